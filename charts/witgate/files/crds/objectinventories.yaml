# Generated from host/api by: make generate
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    argocd.argoproj.io/sync-options: Delete=false,Prune=false
    helm.sh/resource-policy: keep
  name: objectinventories.witgate.dev
spec:
  group: witgate.dev
  names:
    kind: ObjectInventory
    plural: objectinventories
    singular: objectinventory
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.owner
      name: Owner
      type: string
    - jsonPath: .spec.page
      name: Page
      type: integer
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          Lists the generated objects that witgate manages and may delete. Only the
          controller writes it.
        properties:
          spec:
            description: >-
              One page of an inventory. Records are lines of JSON, which the API server
              stores far faster than nested fields.
            properties:
              owner:
                description: The template that generated the objects, such as ClusterWasmTemplate/quota.
                type: string
              page:
                description: >-
                  Page 0 holds the template's last good revision. The other pages list its
                  objects.
                format: uint32
                minimum: 0.0
                type: integer
              records:
                description: One line of JSON for each subject.
                type: string
            required:
            - owner
            - page
            - records
            type: object
        required:
        - spec
        title: ObjectInventory
        type: object
    served: true
    storage: true
