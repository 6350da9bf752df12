# Generated from host/api by: make generate
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    argocd.argoproj.io/sync-options: Delete=false,Prune=false
    helm.sh/resource-policy: keep
  name: policywaivers.witgate.dev
spec:
  group: witgate.dev
  names:
    categories:
    - witgate
    kind: PolicyWaiver
    plural: policywaivers
    singular: policywaiver
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.expires
      name: Expires
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].reason
      name: Reason
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: Exempts workloads, users or namespaces from policies until a date.
        properties:
          spec:
            description: Who or what is exempt from which policies, and until when.
            properties:
              expires:
                description: When the waiver ends, such as 2030-01-31T00:00:00Z.
                format: date-time
                type: string
              messages:
                description: |-
                  Exempts only the violations whose message matches one of these regular expressions, in Go's syntax. The policy's
                  failures and patches then keep their effect. The list may not be empty, and no pattern may match an empty message.
                items:
                  type: string
                maxItems: 64
                nullable: true
                type: array
              namespaces:
                description: |-
                  Exempts objects in these namespaces. Set at least one of `namespaces`, `workloads` and `users`. A request must
                  match every list that is set. Names may start or end with `*`.
                items:
                  type: string
                type: array
              policies:
                description: The policies that the waiver exempts from.
                items:
                  properties:
                    kind:
                      description: The policy's kind. The default is ClusterWasmPolicy.
                      nullable: true
                      type: string
                    name:
                      description: The policy's name.
                      type: string
                    namespace:
                      description: The policy's namespace, if it is a WasmPolicy.
                      nullable: true
                      type: string
                  required:
                  - name
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                minItems: 1
                type: array
              reason:
                description: Why the waiver was granted. It is only for people to read.
                nullable: true
                type: string
              users:
                description: Exempts requests by these users.
                items:
                  type: string
                type: array
              workloads:
                description: Exempts these objects.
                items:
                  properties:
                    kind:
                      description: The object's kind, such as DaemonSet. By default, any kind matches.
                      nullable: true
                      type: string
                    name:
                      description: The object's name or generateName. `agent*` covers a workload and its Pods.
                      type: string
                    namespace:
                      description: |-
                        The object's namespace, or the empty string for a cluster-scoped object. It is required, because anyone could
                        use the same name in another namespace.
                      type: string
                  required:
                  - name
                  - namespace
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
            required:
            - expires
            - policies
            type: object
            x-kubernetes-preserve-unknown-fields: true
          status:
            description: The state of the waiver.
            nullable: true
            properties:
              conditions:
                description: "`Ready` is true while the waiver is in force."
                items:
                  description: >-
                    Condition contains details for one aspect of the current state of this API
                    Resource.
                  properties:
                    lastTransitionTime:
                      description: >-
                        lastTransitionTime is the last time the condition transitioned from one status
                        to another. This should be when the underlying condition changed.  If that is not
                        known, then using the time when the API field changed is acceptable.
                      format: date-time
                      type: string
                    message:
                      description: >-
                        message is a human readable message indicating details about the transition.
                        This may be an empty string.
                      type: string
                    observedGeneration:
                      description: >-
                        observedGeneration represents the .metadata.generation that the condition was
                        set based upon. For instance, if .metadata.generation is currently 12, but the
                        .status.conditions[x].observedGeneration is 9, the condition is out of date with
                        respect to the current state of the instance.
                      format: int64
                      type: integer
                    reason:
                      description: >-
                        reason contains a programmatic identifier indicating the reason for the
                        condition's last transition. Producers of specific condition types may define expected
                        values and meanings for this field, and whether the values are considered a
                        guaranteed API. The value should be a CamelCase string. This field may not be empty.
                      type: string
                    status:
                      description: status of the condition, one of True, False, Unknown.
                      type: string
                    type:
                      description: type of condition in CamelCase or in foo.example.com/CamelCase.
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
              lastEvent:
                description: >-
                  The reason of the latest Event about the waiver's end, and that end. It keeps
                  the Event from being repeated.
                nullable: true
                type: string
            type: object
        required:
        - spec
        title: PolicyWaiver
        type: object
        x-kubernetes-preserve-unknown-fields: true
    served: true
    storage: true
    subresources:
      status: {}
