apiVersion: witgate.dev/v1alpha1
kind: ClusterWasmTemplate
metadata: {name: starter}
spec:
  forEach: {labelSelector: {matchLabels: {tenant: "true"}}}
  source:
    jinja: |
      apiVersion: v1
      kind: ResourceQuota
      metadata: {name: starter}
      spec:
        hard: {cpu: 0.5}
      ---
      apiVersion: rbac.authorization.k8s.io/v1
      kind: RoleBinding
      metadata: {name: viewers}
      roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: view}
      subjects:
        - kind: Group
          name: {{ subject.metadata.name }}-viewers
