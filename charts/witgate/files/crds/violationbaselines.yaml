# Generated from host/api by: make generate
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    argocd.argoproj.io/sync-options: Delete=false,Prune=false
    helm.sh/resource-policy: keep
  name: violationbaselines.witgate.dev
spec:
  group: witgate.dev
  names:
    kind: ViolationBaseline
    plural: violationbaselines
    singular: violationbaseline
  scope: Cluster
  versions:
  - name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          Lists the violations that a namespace's workloads may keep. Only the controller
          writes it.
        properties:
          spec:
            description: >-
              One namespace's workloads, for the cluster's policies or for the namespace's
              own.
            properties:
              namespaceUid:
                description: The UID of the namespace.
                type: string
              policies:
                additionalProperties:
                  properties:
                    denies:
                      default: false
                      description: Whether the policy denies in the namespace. No workload is added from then on.
                      type: boolean
                    revision:
                      default: ""
                      description: A hash of the code, parameters and match that gave the violations.
                      type: string
                    uid:
                      default: ""
                      description: The policy's UID.
                      type: string
                    workloads:
                      additionalProperties:
                        properties:
                          isOutdated:
                            description: >-
                              Whether the policy has changed since it saw that spec. If the workload returns
                              to it, it is checked again.
                            type: boolean
                          name:
                            default: ""
                            description: The workload's kind and name, for people to read.
                            type: string
                          ofEarlier:
                            description: >-
                              A hash of each further violation of its earlier specs, until the rollout that
                              replaces them has ended.
                            items:
                              type: string
                            type: array
                          ofPods:
                            default: []
                            description: >-
                              A hash of each further violation of its Pods, such as that of an injected
                              container.
                            items:
                              type: string
                            type: array
                          ofSpec:
                            default: []
                            description: A hash of each violation that follows from the workload's spec.
                            items:
                              type: string
                            type: array
                          spec:
                            default: ""
                            description: A hash of its latest spec that had no other violation.
                            type: string
                          templates:
                            default: []
                            description: A hash of the Pod template of each of its own ReplicaSets or Jobs.
                            items:
                              type: string
                            type: array
                        type: object
                      default: {}
                      description: The workloads that have violations, by UID.
                      type: object
                  type: object
                default: {}
                description: By the policy's kind and name.
                type: object
            required:
            - namespaceUid
            type: object
        required:
        - spec
        title: ViolationBaseline
        type: object
    served: true
    storage: true
