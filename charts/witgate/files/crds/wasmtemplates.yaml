# Generated from host/api by: make generate
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    argocd.argoproj.io/sync-options: Delete=false,Prune=false
    helm.sh/resource-policy: keep
  name: wasmtemplates.witgate.dev
spec:
  group: witgate.dev
  names:
    categories:
    - witgate
    kind: WasmTemplate
    plural: wasmtemplates
    singular: wasmtemplate
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].reason
      name: Reason
      type: string
    - jsonPath: .status.subjects
      name: Subjects
      type: integer
    - jsonPath: .status.objects
      name: Objects
      type: integer
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: Keeps generated objects in place in its own namespace.
        properties:
          spec:
            description: A template for its own namespace.
            properties:
              adopt:
                description: >-
                  Takes over objects that already exist. Without it they are reported and left
                  alone.
                type: boolean
              allowDeletionOf:
                description: |-
                  Which of Namespace, PersistentVolume, PersistentVolumeClaim and CustomResourceDefinition may be deleted. By
                  default they stay.
                items:
                  type: string
                type: array
              allowOtherNamespaces:
                description: >-
                  Lets a cluster template generate objects that are cluster-scoped or outside the
                  subject's namespace.
                type: boolean
              deleteAdopted:
                description: >-
                  Lets an object that was taken over be deleted, like one that witgate created.
                  By default it is released.
                type: boolean
              deletionPolicy:
                description: >-
                  What becomes of an object that is no longer generated, or whose template is
                  deleted. By default, Delete.
                enum:
                - Delete
                - Orphan
                - null
                nullable: true
                type: string
              forEach:
                description: |-
                  The subjects that the template renders for, once each. A WasmTemplate sees only its own Namespace and the objects
                  in it.
                nullable: true
                properties:
                  annotationSelector:
                    description: Selects by the subject's annotations.
                    nullable: true
                    properties:
                      matchExpressions:
                        description: >-
                          matchExpressions is a list of label selector requirements. The requirements are
                          ANDed.
                        items:
                          description: >-
                            A label selector requirement is a selector that contains values, a key, and an
                            operator that relates the key and values.
                          properties:
                            key:
                              description: key is the label key that the selector applies to.
                              type: string
                            operator:
                              description: >-
                                operator represents a key's relationship to a set of values. Valid operators
                                are In, NotIn, Exists and DoesNotExist.
                              type: string
                            values:
                              description: >-
                                values is an array of string values. If the operator is In or NotIn, the values
                                array must be non-empty. If the operator is Exists or DoesNotExist, the values
                                array must be empty. This array is replaced during a strategic merge patch.
                              items:
                                type: string
                              type: array
                          required:
                          - key
                          - operator
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                      matchLabels:
                        additionalProperties:
                          type: string
                        description: >-
                          matchLabels is a map of {key,value} pairs. A single {key,value} in the
                          matchLabels map is equivalent to an element of matchExpressions, whose key field is
                          "key", the operator is "In", and the values array contains only "value". The
                          requirements are ANDed.
                        type: object
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  apiVersion:
                    description: By default, v1.
                    nullable: true
                    type: string
                  kind:
                    description: By default, Namespace.
                    nullable: true
                    type: string
                  labelSelector:
                    description: Selects by the subject's labels.
                    nullable: true
                    properties:
                      matchExpressions:
                        description: >-
                          matchExpressions is a list of label selector requirements. The requirements are
                          ANDed.
                        items:
                          description: >-
                            A label selector requirement is a selector that contains values, a key, and an
                            operator that relates the key and values.
                          properties:
                            key:
                              description: key is the label key that the selector applies to.
                              type: string
                            operator:
                              description: >-
                                operator represents a key's relationship to a set of values. Valid operators
                                are In, NotIn, Exists and DoesNotExist.
                              type: string
                            values:
                              description: >-
                                values is an array of string values. If the operator is In or NotIn, the values
                                array must be non-empty. If the operator is Exists or DoesNotExist, the values
                                array must be empty. This array is replaced during a strategic merge patch.
                              items:
                                type: string
                              type: array
                          required:
                          - key
                          - operator
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                      matchLabels:
                        additionalProperties:
                          type: string
                        description: >-
                          matchLabels is a map of {key,value} pairs. A single {key,value} in the
                          matchLabels map is equivalent to an element of matchExpressions, whose key field is
                          "key", the operator is "In", and the values array contains only "value". The
                          requirements are ANDed.
                        type: object
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                type: object
                x-kubernetes-preserve-unknown-fields: true
              ignore:
                description: Fields that are never written or repaired.
                items:
                  description: A field of the generated objects.
                  properties:
                    kind:
                      description: Only in objects of this kind.
                      nullable: true
                      type: string
                    name:
                      description: Only in objects of this name.
                      nullable: true
                      type: string
                    path:
                      description: |-
                        Such as `spec.replicas`, `spec.containers[name=web].image`, `spec.ports[*].nodePort` or
                        `metadata.labels["example.com/tier"]`.
                      type: string
                  required:
                  - path
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
              ownership:
                description: |-
                  What the template owns. With Objects, the default, it creates, repairs and deletes whole objects. With Fields it
                  sets and withdraws some fields of objects that exist. With Once it creates an object and leaves it to others.
                enum:
                - Objects
                - Fields
                - Once
                - null
                nullable: true
                type: string
              parameters:
                description: >-
                  Given to the guest with every subject. Jinja reads them as `parameters`, and a
                  Go template as `.Parameters`.
                type: object
                x-kubernetes-preserve-unknown-fields: true
              pruneLimit:
                description: |-
                  How many objects may be pruned within a minute before the rest wait for an acknowledgement. By default 100, or
                  10 when that is most of the template's objects and spans several subjects.
                format: uint32
                minimum: 0.0
                nullable: true
                type: integer
              recreateFor:
                description: Immutable fields for whose change the object is deleted and created again.
                items:
                  description: A field of the generated objects.
                  properties:
                    kind:
                      description: Only in objects of this kind.
                      nullable: true
                      type: string
                    name:
                      description: Only in objects of this name.
                      nullable: true
                      type: string
                    path:
                      description: |-
                        Such as `spec.replicas`, `spec.containers[name=web].image`, `spec.ports[*].nodePort` or
                        `metadata.labels["example.com/tier"]`.
                      type: string
                  required:
                  - path
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
              required:
                description: |-
                  A namespace that is created from now on, and that the template selects, takes no Pod until its objects have been
                  in place once. Only for a cluster template over Namespaces.
                type: boolean
              serviceAccountName:
                description: |-
                  The ServiceAccount that reads subjects and lookups and writes the objects. Whoever changes the template or its
                  module must be allowed to impersonate it. A cluster template's is in witgate's namespace, and defaults to
                  witgate-writer.
                nullable: true
                type: string
              setOnce:
                description: Fields that are written when the object is created, and then left to others.
                items:
                  description: A field of the generated objects.
                  properties:
                    kind:
                      description: Only in objects of this kind.
                      nullable: true
                      type: string
                    name:
                      description: Only in objects of this name.
                      nullable: true
                      type: string
                    path:
                      description: |-
                        Such as `spec.replicas`, `spec.containers[name=web].image`, `spec.ports[*].nodePort` or
                        `metadata.labels["example.com/tier"]`.
                      type: string
                  required:
                  - path
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
              source:
                description: The template's code. Set exactly one field, apart from those that go with `oci`.
                properties:
                  file:
                    description: >-
                      The path of a component, relative to the manifest. It works only offline, as in
                      `witgate render`.
                    nullable: true
                    type: string
                  goTemplate:
                    description: >-
                      A Go template that prints YAML documents. Dot is the subject, as in `.Name` and
                      `.Labels`, plus `.Parameters`.
                    nullable: true
                    type: string
                  jinja:
                    description: Jinja that prints YAML documents, from `subject` and `parameters`.
                    nullable: true
                    type: string
                  module:
                    description: >-
                      The name of a WasmModule in the same namespace, or for a cluster template of a
                      ClusterWasmModule.
                    nullable: true
                    type: string
                  oci:
                    description: |-
                      A component in a registry that the cluster's administrator allows, as `HOST/PATH@sha256:…`. A tag before the
                      digest is ignored, and a tag alone is refused.
                    nullable: true
                    type: string
                  publicKey:
                    description: "With `oci`: a cosign public key in PEM, or several. One of them must have signed the digest."
                    nullable: true
                    type: string
                  pullSecret:
                    description: |-
                      With `oci`: a Secret of type kubernetes.io/dockerconfigjson, in the same namespace or for a cluster kind in
                      witgate's. It is read as `spec.serviceAccountName`, which must be allowed to get it.
                    nullable: true
                    type: string
                type: object
                x-kubernetes-preserve-unknown-fields: true
            required:
            - source
            type: object
            x-kubernetes-preserve-unknown-fields: true
          status:
            description: What the controller has made of the template.
            nullable: true
            properties:
              active:
                description: The revision in force. After a broken update, that is the last good one.
                nullable: true
                properties:
                  digest:
                    description: The SHA-256 of the component or of the source text.
                    type: string
                  generation:
                    description: The template's generation at that revision.
                    format: int64
                    type: integer
                  module:
                    description: >-
                      The component, if the source is a module or in a registry. Its chunks are kept
                      for as long as it is named here.
                    nullable: true
                    properties:
                      chunks:
                        description: >-
                          The names of the chunks that, joined in this order, are the compressed
                          component.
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
                required:
                - digest
                - generation
                type: object
              conditions:
                description: "`Ready` is true when every object of the current spec is in place."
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
              hasReadSecrets:
                description: >-
                  Whether a WasmTemplate's objects may hold values from a Secret, so that
                  `witgate diff` hides them.
                type: boolean
              objects:
                default: 0
                description: How many generated objects the inventory lists.
                format: uint32
                minimum: 0.0
                type: integer
              problems:
                description: The first few things that are wrong.
                items:
                  description: One thing that is wrong.
                  properties:
                    message:
                      description: The cause and the fix.
                      type: string
                    reason:
                      description: One word, such as Forbidden.
                      type: string
                  required:
                  - message
                  - reason
                  type: object
                type: array
              required:
                description: Which namespaces wait for the objects of a required template.
                nullable: true
                properties:
                  existing:
                    description: The UIDs of those among them that were created in that very second.
                    items:
                      type: string
                    type: array
                  forEach:
                    description: |-
                      The subjects that the template renders for, once each. A WasmTemplate sees only its own Namespace and the objects
                      in it.
                    properties:
                      annotationSelector:
                        description: Selects by the subject's annotations.
                        nullable: true
                        properties:
                          matchExpressions:
                            description: >-
                              matchExpressions is a list of label selector requirements. The requirements are
                              ANDed.
                            items:
                              description: >-
                                A label selector requirement is a selector that contains values, a key, and an
                                operator that relates the key and values.
                              properties:
                                key:
                                  description: key is the label key that the selector applies to.
                                  type: string
                                operator:
                                  description: >-
                                    operator represents a key's relationship to a set of values. Valid operators
                                    are In, NotIn, Exists and DoesNotExist.
                                  type: string
                                values:
                                  description: >-
                                    values is an array of string values. If the operator is In or NotIn, the values
                                    array must be non-empty. If the operator is Exists or DoesNotExist, the values
                                    array must be empty. This array is replaced during a strategic merge patch.
                                  items:
                                    type: string
                                  type: array
                              required:
                              - key
                              - operator
                              type: object
                            type: array
                          matchLabels:
                            additionalProperties:
                              type: string
                            description: >-
                              matchLabels is a map of {key,value} pairs. A single {key,value} in the
                              matchLabels map is equivalent to an element of matchExpressions, whose key field is
                              "key", the operator is "In", and the values array contains only "value". The
                              requirements are ANDed.
                            type: object
                        type: object
                      apiVersion:
                        description: By default, v1.
                        nullable: true
                        type: string
                      kind:
                        description: By default, Namespace.
                        nullable: true
                        type: string
                      labelSelector:
                        description: Selects by the subject's labels.
                        nullable: true
                        properties:
                          matchExpressions:
                            description: >-
                              matchExpressions is a list of label selector requirements. The requirements are
                              ANDed.
                            items:
                              description: >-
                                A label selector requirement is a selector that contains values, a key, and an
                                operator that relates the key and values.
                              properties:
                                key:
                                  description: key is the label key that the selector applies to.
                                  type: string
                                operator:
                                  description: >-
                                    operator represents a key's relationship to a set of values. Valid operators
                                    are In, NotIn, Exists and DoesNotExist.
                                  type: string
                                values:
                                  description: >-
                                    values is an array of string values. If the operator is In or NotIn, the values
                                    array must be non-empty. If the operator is Exists or DoesNotExist, the values
                                    array must be empty. This array is replaced during a strategic merge patch.
                                  items:
                                    type: string
                                  type: array
                              required:
                              - key
                              - operator
                              type: object
                            type: array
                          matchLabels:
                            additionalProperties:
                              type: string
                            description: >-
                              matchLabels is a map of {key,value} pairs. A single {key,value} in the
                              matchLabels map is equivalent to an element of matchExpressions, whose key field is
                              "key", the operator is "In", and the values array contains only "value". The
                              requirements are ANDed.
                            type: object
                        type: object
                    type: object
                  since:
                    description: When the newest of the namespaces that existed was created.
                    format: date-time
                    type: string
                required:
                - existing
                - forEach
                - since
                type: object
              subjects:
                default: 0
                description: How many subjects are selected.
                format: uint32
                minimum: 0.0
                type: integer
            type: object
        required:
        - spec
        title: WasmTemplate
        type: object
        x-kubernetes-preserve-unknown-fields: true
    served: true
    storage: true
    subresources:
      status: {}
