apiVersion: witgate.dev/v1alpha1
kind: WasmPolicy
metadata: {name: owned}
spec:
  match: {kinds: [{apiGroups: [""], kinds: [Pod]}]}
  parameters: {label: owner}
  source:
    rego: |
      package owned
      violation contains {"msg": msg} if {
        not input.review.object.metadata.labels[input.parameters.label]
        msg := sprintf("the label %s is missing", [input.parameters.label])
      }
