# Lets the policy's lookups read Ingresses.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: witgate-unique-ingress-hosts
  labels: {witgate.dev/aggregate-to-writer: "true"}
rules:
- {apiGroups: [networking.k8s.io], resources: [ingresses], verbs: [list]}
---
apiVersion: witgate.dev/v1alpha1
kind: ClusterWasmPolicy
metadata: {name: unique-ingress-hosts}
spec:
  source: {module: unique-ingress-hosts}
  parameters: {shareWithinNamespace: false}
