# Generated from host/api by: make generate
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    argocd.argoproj.io/sync-options: Delete=false,Prune=false
    helm.sh/resource-policy: keep
  name: clusterwasmmodulechunks.witgate.dev
spec:
  group: witgate.dev
  names:
    kind: ClusterWasmModuleChunk
    plural: clusterwasmmodulechunks
    singular: clusterwasmmodulechunk
  scope: Cluster
  versions:
  - name: v1alpha1
    schema:
      openAPIV3Schema:
        description: A piece of a ClusterWasmModule. It is deleted once nothing uses it.
        properties:
          spec:
            description: >-
              A piece of a compressed component. Its name is `sha256-DIGEST-LENGTH`, with the
              digest and length of `data`.
            properties:
              data:
                description: The bytes, in base64. They cannot be changed.
                maxLength: 1048576
                type: string
                x-kubernetes-validations:
                - message: a chunk cannot be changed
                  rule: self == oldSelf
            required:
            - data
            type: object
        required:
        - spec
        title: ClusterWasmModuleChunk
        type: object
    served: true
    storage: true
