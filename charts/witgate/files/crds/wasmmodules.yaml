# Generated from host/api by: make generate
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    argocd.argoproj.io/sync-options: Delete=false,Prune=false
    helm.sh/resource-policy: keep
  name: wasmmodules.witgate.dev
spec:
  group: witgate.dev
  names:
    categories:
    - witgate
    kind: WasmModule
    plural: wasmmodules
    singular: wasmmodule
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.world
      name: World
      type: string
    - jsonPath: .spec.revisions[0].size
      name: Size
      type: integer
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].reason
      name: Reason
      type: string
    - jsonPath: .spec.revisions[0].digest
      name: Digest
      priority: 1
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: A component for the policies and templates of its own namespace.
        properties:
          spec:
            description: The revisions of a component, as `witgate push` writes them.
            properties:
              revisions:
                description: |-
                  The current revision, then earlier ones. `source.module: NAME` runs the current revision, and `NAME@DIGEST` runs
                  the one with that digest.
                items:
                  description: One build of a component, and where its bytes are.
                  properties:
                    chunks:
                      description: The names of the chunks that hold the compressed component, in order.
                      items:
                        pattern: ^sha256-[0-9a-f]{64}-[1-9][0-9]{0,6}$
                        type: string
                      maxItems: 4096
                      minItems: 1
                      type: array
                    compression:
                      description: How the component was compressed before it was cut into chunks.
                      enum:
                      - zstd
                      type: string
                    digest:
                      description: The SHA-256 of the component, as `sha256:` and 64 hexadecimal digits.
                      pattern: ^sha256:[0-9a-f]{64}$
                      type: string
                    size:
                      description: The component's length in bytes.
                      format: int64
                      minimum: 0.0
                      type: integer
                  required:
                  - chunks
                  - compression
                  - digest
                  - size
                  type: object
                maxItems: 32
                minItems: 1
                type: array
            required:
            - revisions
            type: object
          status:
            description: The state of the module's current revision.
            nullable: true
            properties:
              conditions:
                description: "`Ready` is true when the revision is complete, matches its digest and compiles."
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
              summary:
                description: The component's own description of what it does.
                nullable: true
                type: string
              world:
                description: "The interface that the component implements: `policy` or `template`."
                nullable: true
                type: string
            type: object
        required:
        - spec
        title: WasmModule
        type: object
    served: true
    storage: true
    subresources:
      status: {}
