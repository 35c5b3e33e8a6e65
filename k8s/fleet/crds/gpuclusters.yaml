# Made from the models in src/forebay/fleet/resources by `make reference`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: gpuclusters.forebay.dev
spec:
  group: forebay.dev
  scope: Cluster
  names:
    kind: GPUCluster
    plural: gpuclusters
    categories:
    - forebay
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Region
      type: string
      jsonPath: .spec.region
    - name: Phase
      type: string
      jsonPath: .status.phase
    - name: GPUs
      type: integer
      jsonPath: .status.totalGPUs
    - name: Healthy
      type: integer
      jsonPath: .status.healthyGPUs
    - name: Allocated
      type: integer
      jsonPath: .status.allocatedGPUs
    - name: Reason
      type: string
      jsonPath: .status.conditions[?(@.type=="Healthy")].reason
    - name: Heartbeat
      type: date
      jsonPath: .status.report.time
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        description: A Kubernetes cluster with GPUs and an agent.
        properties:
          spec:
            properties:
              region:
                default: ''
                maxLength: 63
                type: string
              costFactor:
                default: 1
                description: What a GPU costs you here, against the other clusters. It steers placement, and changes no tenant's
                  price.
                maximum: 100
                minimum: 0.01
                type: number
              gatewayUrl:
                maxLength: 300
                pattern: ^https?://[-a-zA-Z0-9.:\[\]]+$
                type: string
                description: Where workers reach this cluster's Gateway. Unset, they call each pod at its own address.
              workerCIDRs:
                description: The addresses of workers outside this cluster that call its pods directly.
                items:
                  maxLength: 43
                  pattern: ^[0-9a-fA-F.:]+/[0-9]{1,3}$
                  type: string
                maxItems: 64
                type: array
            type: object
            default:
              region: ''
              costFactor: 1.0
          status:
            properties:
              phase:
                enum:
                - Pending
                - Ready
                - Degraded
                - Lost
                type: string
              totalGPUs:
                type: integer
              healthyGPUs:
                type: integer
              allocatedGPUs:
                type: integer
              conditions:
                items:
                  properties:
                    type:
                      type: string
                    status:
                      enum:
                      - 'True'
                      - 'False'
                      type: string
                    reason:
                      type: string
                    message:
                      default: ''
                      type: string
                    lastTransitionTime:
                      format: date-time
                      type: string
                    observedGeneration:
                      default: 0
                      type: integer
                  required:
                  - type
                  - status
                  - reason
                  - lastTransitionTime
                  type: object
                maxItems: 64
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              report:
                description: The agent's latest heartbeat.
                properties:
                  time:
                    description: When it was sent, by the agent's clock.
                    format: date-time
                    type: string
                  nodes:
                    items:
                      properties:
                        nodeName:
                          type: string
                        gpuModel:
                          default: ''
                          type: string
                        gpuMemoryBytes:
                          type: integer
                          description: The memory of each GPU, by NVIDIA's label.
                        devices:
                          items:
                            description: A node's whole GPUs, or its MIG instances of one profile.
                            properties:
                              resource:
                                type: string
                              total:
                                maximum: 1000000
                                minimum: 0
                                type: integer
                              healthy:
                                maximum: 1000000
                                minimum: 0
                                type: integer
                              allocated:
                                default: 0
                                maximum: 1000000
                                minimum: 0
                                type: integer
                              foreign:
                                default: 0
                                description: The allocated devices that pods outside the fleet hold.
                                maximum: 1000000
                                minimum: 0
                                type: integer
                            required:
                            - resource
                            - total
                            - healthy
                            type: object
                          type: array
                        migInstances:
                          items:
                            properties:
                              profile:
                                type: string
                              allocated:
                                default: false
                                type: boolean
                              allocatedTo:
                                type: string
                            required:
                            - profile
                            type: object
                          type: array
                        problem:
                          type: string
                          description: Why it takes no new replica.
                        avgUtilization:
                          type: number
                        avgMemoryUsed:
                          type: number
                        avgTemperature:
                          type: number
                        eccErrors:
                          type: integer
                      required:
                      - nodeName
                      type: object
                    type: array
                  endpoints:
                    items:
                      properties:
                        key:
                          description: The endpoint, as NAMESPACE/NAME.
                          type: string
                        pods:
                          items:
                            description: A replica that has a node.
                            properties:
                              name:
                                type: string
                              node:
                                type: string
                              gpus:
                                maximum: 1000000
                                minimum: 0
                                type: integer
                              since:
                                format: date-time
                                type: string
                              ready:
                                default: false
                                type: boolean
                              address:
                                pattern: ^[0-9a-fA-F.:]+$
                                type: string
                              fault:
                                type: string
                                description: Why it has to leave its node.
                            required:
                            - name
                            - node
                            - gpus
                            - since
                            type: object
                          type: array
                        unscheduledSeconds:
                          default: 0
                          description: The longest that a pod has been waiting for a node.
                          type: number
                        problem:
                          type: string
                        traffic:
                          properties:
                            running:
                              default: 0
                              type: number
                            waiting:
                              default: 0
                              type: number
                            requestsPerSecond:
                              default: 0
                              type: number
                            errorsPerSecond:
                              default: 0
                              type: number
                            tokensPerSecond:
                              default: 0
                              type: number
                            firstTokenSeconds:
                              type: number
                            gpuUtilization:
                              type: number
                          type: object
                          default:
                            running: 0.0
                            waiting: 0.0
                            requestsPerSecond: 0.0
                            errorsPerSecond: 0.0
                            tokensPerSecond: 0.0
                        logs:
                          items:
                            properties:
                              pod:
                                type: string
                              lines:
                                description: The lines, each of which starts with its time.
                                items:
                                  type: string
                                type: array
                              problem:
                                type: string
                            required:
                            - pod
                            type: object
                          type: array
                      required:
                      - key
                      type: object
                    type: array
                  cachedModels:
                    items:
                      properties:
                        cache:
                          type: string
                        namespace:
                          type: string
                        name:
                          type: string
                        revision:
                          type: string
                        state:
                          enum:
                          - Pending
                          - Downloading
                          - Ready
                          - Failed
                          type: string
                      required:
                      - cache
                      - namespace
                      - name
                      - revision
                      - state
                      type: object
                    type: array
                  pendingWorkloads:
                    default: 0
                    type: integer
                  admittedWorkloads:
                    default: 0
                    type: integer
                  problems:
                    items:
                      type: string
                    type: array
                required:
                - time
                type: object
                x-kubernetes-map-type: atomic
            type: object
        type: object
        x-kubernetes-validations:
        - rule: self.metadata.name.matches('^[a-z]([-a-z0-9]{0,38}[a-z0-9])?$')
          message: a name has up to 40 small letters, digits and hyphens, and starts with a letter
