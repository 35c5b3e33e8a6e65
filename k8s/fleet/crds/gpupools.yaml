# Made from the models in src/forebay/fleet/resources by `make reference`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: gpupools.forebay.dev
spec:
  group: forebay.dev
  scope: Cluster
  names:
    kind: GPUPool
    plural: gpupools
    categories:
    - forebay
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Model
      type: string
      jsonPath: .spec.hardware.gpuModel
    - name: GPUs
      type: integer
      jsonPath: .status.totalGPUs
    - name: Allocated
      type: integer
      jsonPath: .status.allocatedGPUs
    - name: Available
      type: integer
      jsonPath: .status.availableGPUs
    - name: Ready
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].status
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        description: One type of GPU over several clusters, with its tiers and prices.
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
              hardware:
                properties:
                  gpuModel:
                    description: 'The GPU''s name, such as A100-80GB. Each of its words with a digit has to be in a node''s

                      nvidia.com/gpu.product.'
                    maxLength: 256
                    minLength: 1
                    type: string
                  interconnect:
                    enum:
                    - nvlink
                    - pcie
                    type: string
                    description: A note for people to read. Nothing acts on it.
                  gpuMemory:
                    pattern: ^[1-9][0-9]{0,8}(\.[0-9]{1,3})?(M|G|T|Mi|Gi|Ti)$
                    type: string
                    description: The memory of each GPU, for nodes that have no label nvidia.com/gpu.memory.
                  migProfile:
                    maxLength: 20
                    pattern: ^[0-9]+g\.[0-9]+gb$
                    type: string
                    description: A MIG profile such as 3g.40gb. The pool then hands out these instances in place of whole
                      GPUs.
                required:
                - gpuModel
                type: object
              scheduling:
                properties:
                  preemption:
                    properties:
                      withinPool:
                        default: LowerPriority
                        enum:
                        - LowerPriority
                        - Never
                        type: string
                      crossPool:
                        default: Never
                        type: string
                        enum:
                        - Never
                    type: object
                    default:
                      withinPool: LowerPriority
                      crossPool: Never
                  flavorFungibility:
                    default: WhenCanPreempt
                    description: When Kueue stops looking for another flavour.
                    enum:
                    - WhenCanPreempt
                    - WhenCanBorrow
                    type: string
                  fairSharing:
                    properties:
                      weight:
                        default: 1
                        description: Only 1 is allowed, since one weight for all the tenants of a pool would change nothing.
                        maximum: 1000
                        minimum: 0
                        type: integer
                    type: object
                    x-kubernetes-validations:
                    - message: 'weight has to be 1: tenants share a pool by their quotas and priorities'
                      rule: self.weight == 1
                    default:
                      weight: 1
                type: object
                default:
                  preemption:
                    crossPool: Never
                    withinPool: LowerPriority
                  flavorFungibility: WhenCanPreempt
                  fairSharing:
                    weight: 1
              placement:
                properties:
                  weights:
                    description: The weights of the parts of a cluster's score, each of which is from 0 to 1.
                    properties:
                      headroom:
                        default: 1
                        maximum: 1000
                        minimum: 0
                        type: number
                      cacheHit:
                        default: 2
                        maximum: 1000
                        minimum: 0
                        type: number
                      locality:
                        default: 2
                        maximum: 1000
                        minimum: 0
                        type: number
                      fragmentation:
                        default: 1
                        maximum: 1000
                        minimum: 0
                        type: number
                      cost:
                        default: 1
                        maximum: 1000
                        minimum: 0
                        type: number
                      spread:
                        default: 5
                        maximum: 1000
                        minimum: 0
                        type: number
                    type: object
                    default:
                      headroom: 1.0
                      cacheHit: 2.0
                      locality: 2.0
                      fragmentation: 1.0
                      cost: 1.0
                      spread: 5.0
                  preferredRegions:
                    description: The regions for endpoints that name none, which is usually the workers' region.
                    items:
                      maxLength: 63
                      type: string
                    maxItems: 64
                    type: array
                type: object
                default:
                  weights:
                    cacheHit: 2.0
                    cost: 1.0
                    fragmentation: 1.0
                    headroom: 1.0
                    locality: 2.0
                    spread: 5.0
              tiers:
                items:
                  properties:
                    name:
                      enum:
                      - reserved
                      - on-demand
                      - spot
                      type: string
                    priority:
                      maximum: 1000000
                      minimum: 0
                      type: integer
                      description: Unset, it is 1000 for reserved, 100 for on-demand and 10 for spot.
                    preemptible:
                      type: boolean
                      description: Unset, every tier but reserved is preemptible.
                    pricePerGPUHour:
                      default: '0'
                      pattern: ^[0-9]{1,12}(\.[0-9]{1,6})?$
                      type: string
                  required:
                  - name
                  type: object
                maxItems: 3
                minItems: 1
                type: array
                x-kubernetes-list-map-keys:
                - name
                x-kubernetes-list-type: map
            required:
            - hardware
            - tiers
            type: object
          status:
            properties:
              totalGPUs:
                default: 0
                type: integer
              allocatedGPUs:
                default: 0
                type: integer
              availableGPUs:
                default: 0
                description: The GPUs that are healthy, and neither in use nor held for a replica.
                type: integer
              clusters:
                items:
                  properties:
                    name:
                      type: string
                    totalGPUs:
                      type: integer
                    allocatedGPUs:
                      type: integer
                    availableGPUs:
                      type: integer
                  required:
                  - name
                  - totalGPUs
                  - allocatedGPUs
                  - availableGPUs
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
