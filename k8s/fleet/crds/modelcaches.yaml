# Made from the models in src/forebay/fleet/resources by `make reference`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: modelcaches.forebay.dev
spec:
  group: forebay.dev
  scope: Cluster
  names:
    kind: ModelCache
    plural: modelcaches
    categories:
    - forebay
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Phase
      type: string
      jsonPath: .status.phase
    - name: Copies
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].message
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        description: Weights to fetch ahead of the endpoints that will use them.
        properties:
          spec:
            properties:
              clusterSelector:
                description: Chooses clusters by the labels of their GPUCluster. An empty one chooses all.
                properties:
                  matchLabels:
                    additionalProperties:
                      type: string
                    type: object
                  matchExpressions:
                    items:
                      properties:
                        key:
                          maxLength: 256
                          minLength: 1
                          type: string
                        operator:
                          enum:
                          - In
                          - NotIn
                          - Exists
                          - DoesNotExist
                          type: string
                        values:
                          items:
                            type: string
                          type: array
                      required:
                      - key
                      - operator
                      type: object
                    type: array
                type: object
                default: {}
              models:
                items:
                  properties:
                    name:
                      maxLength: 256
                      pattern: ^[a-zA-Z0-9][-a-zA-Z0-9_./:@]*$
                      type: string
                    source:
                      default: huggingface
                      type: string
                      enum:
                      - huggingface
                    revision:
                      default: main
                      maxLength: 128
                      pattern: ^[a-zA-Z0-9][-a-zA-Z0-9_./]*$
                      type: string
                    secretRef:
                      maxLength: 253
                      pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                      type: string
                      description: A Secret with HF_TOKEN, in each of the namespaces.
                  required:
                  - name
                  type: object
                maxItems: 64
                minItems: 1
                type: array
              storage:
                properties:
                  type:
                    default: pvc
                    type: string
                    enum:
                    - pvc
                  storageClass:
                    maxLength: 253
                    pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                    type: string
                    description: It has to offer ReadWriteMany.
                  size:
                    default: 100Gi
                    pattern: ^[1-9][0-9]{0,8}(\.[0-9]{1,3})?(M|G|T|Mi|Gi|Ti)$
                    type: string
                type: object
                default:
                  type: pvc
                  size: 100Gi
              namespaces:
                description: Each gets a copy, as a pod can only mount a claim of its own namespace. Unset, all tenants' in
                  the cluster.
                items:
                  maxLength: 63
                  pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                  type: string
                maxItems: 256
                type: array
            required:
            - models
            type: object
          status:
            properties:
              phase:
                default: Pending
                enum:
                - Pending
                - Downloading
                - Ready
                - Failed
                type: string
              copies:
                items:
                  properties:
                    cluster:
                      type: string
                    namespace:
                      type: string
                    model:
                      type: string
                    state:
                      enum:
                      - Pending
                      - Downloading
                      - Ready
                      - Failed
                      type: string
                  required:
                  - cluster
                  - namespace
                  - model
                  - state
                  type: object
                type: array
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
            type: object
        required:
        - spec
        type: object
        x-kubernetes-validations:
        - rule: self.metadata.name.matches('^[a-z]([-a-z0-9]{0,38}[a-z0-9])?$')
          message: a name has up to 40 small letters, digits and hyphens, and starts with a letter
