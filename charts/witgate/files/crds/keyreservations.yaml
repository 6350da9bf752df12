# Generated from host/api by: make generate
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    argocd.argoproj.io/sync-options: Delete=false,Prune=false
    helm.sh/resource-policy: keep
  name: keyreservations.witgate.dev
spec:
  group: witgate.dev
  names:
    kind: KeyReservation
    plural: keyreservations
    singular: keyreservation
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.policy
      name: Policy
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          Lists the keys that a policy has granted to requests under way. Only the
          controller writes it.
        properties:
          spec:
            description: One policy's reservations.
            properties:
              policy:
                description: The policy, such as ClusterWasmPolicy/unique-ingress-hosts.
                type: string
              requests:
                default: []
                description: The requests whose objects are not known to be stored yet.
                items:
                  properties:
                    group:
                      default: ""
                      description: The object's API group.
                      type: string
                    id:
                      default: ""
                      description: A random text that tells this request from a repetition of it.
                      type: string
                    keys:
                      default: []
                      description: For each claim, hashes of its key, its parent and its `sharedBy`.
                      items:
                        type: string
                      type: array
                    kind:
                      default: ""
                      description: The object's kind.
                      type: string
                    name:
                      default: ""
                      description: The object's name.
                      type: string
                    namespace:
                      default: ""
                      description: The object's namespace, or nothing.
                      type: string
                    resourceVersion:
                      default: ""
                      description: The version of the object that the request replaces. Empty for a creation.
                      type: string
                    uid:
                      default: ""
                      description: The object's UID.
                      type: string
                  type: object
                type: array
              versions:
                additionalProperties:
                  type: string
                default: {}
                description: >-
                  For each kind, the resource version that a replica must have seen before it may
                  grant a key.
                type: object
            required:
            - policy
            type: object
        required:
        - spec
        title: KeyReservation
        type: object
    served: true
    storage: true
