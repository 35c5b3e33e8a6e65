# Made from the models in src/forebay/fleet/resources by `make reference`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: gputenantquotas.forebay.dev
spec:
  group: forebay.dev
  scope: Cluster
  names:
    kind: GPUTenantQuota
    plural: gputenantquotas
    categories:
    - forebay
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Tenant
      type: string
      jsonPath: .spec.tenant
    - name: Spend
      type: string
      jsonPath: .status.currentMonthSpend
    - name: Budget
      type: string
      jsonPath: .spec.budget.maxMonthlySpend
    - name: Accepted
      type: string
      jsonPath: .status.conditions[?(@.type=="Accepted")].status
    - name: Within budget
      type: string
      jsonPath: .status.conditions[?(@.type=="WithinBudget")].status
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        description: A tenant's namespaces, its limits by pool and tier, and its budget.
        properties:
          spec:
            properties:
              tenant:
                maxLength: 40
                pattern: ^[a-z]([-a-z0-9]{0,38}[a-z0-9])?$
                type: string
              namespaces:
                items:
                  maxLength: 63
                  pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                  type: string
                maxItems: 256
                minItems: 1
                type: array
              groups:
                description: The groups that act for the tenant, besides forebay:tenant:TENANT and its namespaces' service
                  accounts.
                items:
                  maxLength: 256
                  minLength: 1
                  type: string
                maxItems: 64
                type: array
              pools:
                items:
                  properties:
                    poolRef:
                      maxLength: 40
                      pattern: ^[a-z]([-a-z0-9]{0,38}[a-z0-9])?$
                      type: string
                    reserved:
                      properties:
                        gpus:
                          default: 0
                          maximum: 1000000
                          minimum: 0
                          type: integer
                        pricePerGPUHour:
                          pattern: ^[0-9]{1,12}(\.[0-9]{1,6})?$
                          type: string
                          description: This tenant's price, in place of the pool's.
                      type: object
                      default:
                        gpus: 0
                    onDemand:
                      properties:
                        maxGPUs:
                          default: 0
                          maximum: 1000000
                          minimum: 0
                          type: integer
                        pricePerGPUHour:
                          pattern: ^[0-9]{1,12}(\.[0-9]{1,6})?$
                          type: string
                          description: This tenant's price, in place of the pool's.
                      type: object
                      default:
                        maxGPUs: 0
                    spot:
                      properties:
                        maxGPUs:
                          default: 0
                          maximum: 1000000
                          minimum: 0
                          type: integer
                        pricePerGPUHour:
                          pattern: ^[0-9]{1,12}(\.[0-9]{1,6})?$
                          type: string
                          description: This tenant's price, in place of the pool's.
                      type: object
                      default:
                        maxGPUs: 0
                  required:
                  - poolRef
                  type: object
                maxItems: 64
                type: array
                x-kubernetes-list-map-keys:
                - poolRef
                x-kubernetes-list-type: map
              budget:
                properties:
                  maxMonthlySpend:
                    description: The budget for a calendar month, in UTC.
                    pattern: ^[0-9]{1,12}(\.[0-9]{1,6})?$
                    type: string
                  alertThresholds:
                    default:
                    - percent: 80
                      action: alert-only
                    - percent: 100
                      action: block
                    items:
                      properties:
                        percent:
                          maximum: 1000
                          minimum: 1
                          type: integer
                        action:
                          default: alert-only
                          enum:
                          - alert-only
                          - block
                          type: string
                        notifyEmail:
                          maxLength: 256
                          minLength: 1
                          type: string
                          description: An address that is passed to the billing webhook. Forebay sends no mail.
                      required:
                      - percent
                      type: object
                    maxItems: 16
                    minItems: 1
                    type: array
                    x-kubernetes-list-map-keys:
                    - percent
                    x-kubernetes-list-type: map
                required:
                - maxMonthlySpend
                type: object
              priority:
                default: 0
                description: Within a tier that can be preempted, a higher one takes the GPUs of a lower.
                maximum: 1000000
                minimum: 0
                type: integer
            required:
            - tenant
            - namespaces
            type: object
          status:
            properties:
              currentUsage:
                additionalProperties:
                  properties:
                    reservedGPUs:
                      default: 0
                      type: integer
                    onDemandGPUs:
                      default: 0
                      type: integer
                    spotGPUs:
                      default: 0
                      type: integer
                  type: object
                description: 'By pool: what the tenant''s endpoints need, or run if that is more.'
                type: object
              currentMonthSpend:
                default: '0.00'
                type: string
              projectedMonthSpend:
                default: '0.00'
                description: The month's spend if the replicas that run now go on to its end.
                type: string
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
