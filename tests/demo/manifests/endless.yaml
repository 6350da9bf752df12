apiVersion: witgate.dev/v1alpha1
kind: WasmPolicy
metadata: {name: endless}
spec:
  match: {kinds: [{apiGroups: [""], kinds: [ConfigMap]}]}
  source: {module: misbehave}
  parameters: {mode: spin}
