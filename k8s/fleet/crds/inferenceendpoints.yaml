# Made from the models in src/forebay/fleet/resources by `make reference`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: inferenceendpoints.forebay.dev
spec:
  group: forebay.dev
  scope: Namespaced
  names:
    kind: InferenceEndpoint
    plural: inferenceendpoints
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
      jsonPath: .spec.model.name
    - name: Phase
      type: string
      jsonPath: .status.phase
    - name: Ready
      type: integer
      jsonPath: .status.readyReplicas
    - name: Replicas
      type: integer
      jsonPath: .status.totalReplicas
    - name: Reason
      type: string
      jsonPath: .status.conditions[?(@.type=="EndpointReady")].reason
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        description: A model that a tenant wants served.
        properties:
          spec:
            properties:
              model:
                properties:
                  source:
                    enum:
                    - huggingface
                    - s3
                    - oci
                    - local
                    type: string
                  name:
                    description: The name by which jobs ask for the model.
                    maxLength: 256
                    pattern: ^[a-zA-Z0-9][-a-zA-Z0-9_./:@]*$
                    type: string
                  revision:
                    default: main
                    maxLength: 128
                    pattern: ^[a-zA-Z0-9][-a-zA-Z0-9_./]*$
                    type: string
                  uri:
                    maxLength: 256
                    pattern: ^[a-zA-Z0-9][-a-zA-Z0-9_./:@]*$
                    type: string
                    description: s3://BUCKET/PATH, an image, or pvc://CLAIM/PATH. Unset, s3://NAME, the image NAME, or pvc://models/NAME.
                  secretRef:
                    maxLength: 253
                    pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                    type: string
                    description: A Secret beside the pods, with variables such as HF_TOKEN or AWS_ACCESS_KEY_ID. For oci,
                      the pull secret.
                  weightsSize:
                    pattern: ^[1-9][0-9]{0,8}(\.[0-9]{1,3})?(M|G|T|Mi|Gi|Ti)$
                    type: string
                    description: The size of the weights in GPU memory, such as 35Gi. Unset, it is worked out from a name
                      like Llama-70B-AWQ.
                required:
                - source
                - name
                type: object
                x-kubernetes-validations:
                - message: a model from huggingface has a name and no uri
                  rule: self.source != 'huggingface' || !has(self.uri)
                - message: uri has to start with s3://
                  rule: self.source != 's3' || !has(self.uri) || self.uri.startsWith('s3://')
                - message: uri has to be pvc://CLAIM/PATH
                  rule: self.source != 'local' || !has(self.uri) || self.uri.matches('^pvc://[a-z0-9][-.a-z0-9]*(/|$)')
              engine:
                properties:
                  runtime:
                    default: vllm
                    type: string
                    enum:
                    - vllm
                  version:
                    maxLength: 128
                    pattern: ^[a-zA-Z0-9_][-a-zA-Z0-9_.]*$
                    type: string
                    description: The tag of the GPU image. Unset, that of the agent's setting fleet.image.
                  args:
                    items:
                      maxLength: 4096
                      type: string
                    maxItems: 64
                    type: array
                type: object
                x-kubernetes-validations:
                - message: args are over 4,096 characters
                  rule: '!has(self.args) || self.args.map(arg, size(arg)).sum() <= 4096'
                default:
                  runtime: vllm
              resources:
                properties:
                  gpuPool:
                    maxLength: 40
                    pattern: ^[a-z]([-a-z0-9]{0,38}[a-z0-9])?$
                    type: string
                  gpuCount:
                    description: The GPUs of each replica, which are all on one node.
                    maximum: 72
                    minimum: 1
                    type: integer
                  tier:
                    enum:
                    - reserved
                    - on-demand
                    - spot
                    type: string
                  memory:
                    pattern: ^[1-9][0-9]{0,8}(\.[0-9]{1,3})?(M|G|T|Mi|Gi|Ti)$
                    type: string
                    description: The memory of each replica. Unset, it is 32Gi for each GPU.
                  cpu:
                    description: The cores of each replica. Unset, there are 4 for each GPU.
                    minimum: 1
                    pattern: ^([1-9][0-9]{0,6}m|[1-9][0-9]{0,3}(\.[0-9]{1,3})?)$
                    x-kubernetes-int-or-string: true
                required:
                - gpuPool
                - gpuCount
                - tier
                type: object
              scaling:
                properties:
                  minReplicas:
                    default: 1
                    maximum: 1000
                    minimum: 0
                    type: integer
                  maxReplicas:
                    maximum: 1000
                    minimum: 1
                    type: integer
                    description: The most replicas. Unset, it is the same as minReplicas.
                  metrics:
                    items:
                      properties:
                        type:
                          enum:
                          - requestQueueDepth
                          - gpuUtilization
                          - timeToFirstToken
                          type: string
                        target:
                          minimum: 1
                          pattern: ^[1-9][0-9]{0,4}(ms|s|m|h)$
                          x-kubernetes-int-or-string: true
                      required:
                      - type
                      - target
                      type: object
                      x-kubernetes-validations:
                      - message: the target of timeToFirstToken is a time such as 200ms, and that of the others a whole number
                        rule: 'self.type == ''timeToFirstToken'' ? type(self.target) == string : type(self.target) == int'
                      - message: gpuUtilization is a percentage
                        rule: self.type != 'gpuUtilization' || type(self.target) != int || self.target <= 100
                    maxItems: 3
                    type: array
                    x-kubernetes-list-map-keys:
                    - type
                    x-kubernetes-list-type: map
                  scaleDownDelay:
                    default: 5m
                    pattern: ^[1-9][0-9]{0,4}(ms|s|m|h)$
                    type: string
                  scaleToZero:
                    default: false
                    description: Stop the pods when no job wants the model. Their GPUs are still held, and are not charged
                      for.
                    type: boolean
                type: object
                x-kubernetes-validations:
                - message: maxReplicas is below minReplicas
                  rule: '!has(self.maxReplicas) || self.maxReplicas >= self.minReplicas'
                - message: minReplicas of 0 needs scaleToZero
                  rule: self.minReplicas > 0 || self.scaleToZero
                default:
                  minReplicas: 1
                  scaleDownDelay: 5m
                  scaleToZero: false
              routing:
                properties:
                  strategy:
                    default: least-loaded
                    description: Only least-loaded is allowed, which is the default of the workers' own setting routing.strategy.
                    enum:
                    - least-loaded
                    - round-robin
                    - sticky
                    type: string
                  maxConcurrentRequests:
                    default: 256
                    description: How many requests each replica runs at once.
                    maximum: 100000
                    minimum: 1
                    type: integer
                  timeout:
                    default: 300s
                    description: The time limit of a request that comes through a route.
                    pattern: ^[1-9][0-9]{0,4}(ms|s|m|h)$
                    type: string
                type: object
                x-kubernetes-validations:
                - message: 'strategy is not for an endpoint: set routing.strategy on the workers'
                  rule: self.strategy == 'least-loaded'
                default:
                  strategy: least-loaded
                  maxConcurrentRequests: 256
                  timeout: 300s
              ingress:
                properties:
                  enabled:
                    default: false
                    type: boolean
                  hostname:
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    type: string
                  tls:
                    default: true
                    type: boolean
                  rateLimit:
                    properties:
                      requestsPerMinute:
                        maximum: 1000000000
                        minimum: 1
                        type: integer
                    required:
                    - requestsPerMinute
                    type: object
                    description: This is refused, since the Gateway API has no rate limits.
                  auth:
                    properties:
                      type:
                        default: bearer
                        description: 'With either type, callers send `Authorization: Bearer KEY`.'
                        enum:
                        - bearer
                        - api-key
                        type: string
                      secretRef:
                        description: A Secret beside the pods, with the key as `api-key`.
                        maxLength: 253
                        pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                        type: string
                    required:
                    - secretRef
                    type: object
                type: object
                x-kubernetes-validations:
                - message: an ingress needs a hostname and auth
                  rule: '!self.enabled || (has(self.hostname) && has(self.auth))'
                - message: 'rateLimit cannot be applied: limit tenants at Forebay''s gateway, or at your Gateway'
                  rule: '!has(self.rateLimit)'
                default:
                  enabled: false
                  tls: true
              placement:
                properties:
                  preferredRegions:
                    items:
                      maxLength: 63
                      type: string
                    maxItems: 64
                    type: array
                type: object
                default: {}
            required:
            - model
            - resources
            type: object
          status:
            properties:
              phase:
                default: Pending
                enum:
                - Pending
                - Downloading
                - Running
                - Scaling
                - Failed
                type: string
              tenant:
                type: string
              readyReplicas:
                default: 0
                type: integer
              totalReplicas:
                default: 0
                type: integer
              placedOn:
                items:
                  properties:
                    cluster:
                      type: string
                    replicas:
                      description: The replicas that have a node, or a place held for them.
                      type: integer
                    readyReplicas:
                      default: 0
                      type: integer
                    maxReplicas:
                      description: How far KEDA may go there.
                      type: integer
                    gpuUtilization:
                      type: number
                  required:
                  - cluster
                  - replicas
                  - maxReplicas
                  type: object
                type: array
              endpoint:
                type: string
                description: The URL of its ingress.
              modelLoaded:
                default: false
                type: boolean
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
              moves:
                description: The last ten moves between clusters.
                items:
                  properties:
                    time:
                      format: date-time
                      type: string
                    reason:
                      type: string
                    message:
                      type: string
                  required:
                  - time
                  - reason
                  - message
                  type: object
                type: array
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
                description: The ends of the logs, which are here only while `forebay fleet logs` asks for them.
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
