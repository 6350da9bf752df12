# Generated from host/api by: make generate
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    argocd.argoproj.io/sync-options: Delete=false,Prune=false
    helm.sh/resource-policy: keep
  name: decisionqueries.witgate.dev
spec:
  group: witgate.dev
  names:
    kind: DecisionQuery
    plural: decisionqueries
    singular: decisionquery
  scope: Namespaced
  versions:
  - name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          A user who may create a DecisionQuery in a namespace may read that namespace's
          recent decisions, and which cluster policies and waivers apply there.
        properties:
          spec:
            description: |-
              A question about a namespace's recent decisions, as `witgate decisions` asks it.

              Creating the object proves the right to ask. The answer is given to a dry-run update, so it is never stored.
            properties:
              answer:
                description: The answer, as JSON. The controller fills it in.
                nullable: true
                type: string
              id:
                description: >-
                  The ID of one decision. The answer then has only that decision, with all that
                  is needed to replay it.
                nullable: true
                type: string
              secret:
                description: "Set only in the dry run: the random text whose SHA-256, in hexadecimal, is this object's name."
                nullable: true
                type: string
              selection:
                description: "Set only in the dry run: which decisions are wanted, as JSON. The default is the newest of this namespace."
                nullable: true
                type: string
            type: object
        required:
        - spec
        title: DecisionQuery
        type: object
    served: true
    storage: true
