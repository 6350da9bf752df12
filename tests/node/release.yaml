apiVersion: witgate.dev/v1alpha1
kind: PolicyWaiver
metadata: {name: legacy}
spec:
  policies: [{name: config-maps}]
  namespaces: [legacy]
  expires: "2100-01-01T00:00:00Z"
  reason: It predates the policy
---
apiVersion: templates.gatekeeper.sh/v1
kind: ConstraintTemplate
metadata: {name: unlabelled}
spec:
  crd: {spec: {names: {kind: Unlabelled}}}
  targets:
    - target: admission.k8s.gatekeeper.sh
      rego: |
        package unlabelled
        violation[{"msg": "the Constraint refuses it"}] { input.review.object.metadata.labels.bad }
---
apiVersion: constraints.gatekeeper.sh/v1beta1
kind: Unlabelled
metadata: {name: secrets}
spec: {match: {kinds: [{apiGroups: [""], kinds: [Secret]}]}}
---
apiVersion: redhatcop.redhat.io/v1alpha1
kind: NamespaceConfig
metadata: {name: builders}
spec:
  labelSelector: {matchLabels: {kubernetes.io/metadata.name: team-a}}
  templates:
    - objectTemplate: |
        {apiVersion: v1, kind: ServiceAccount, metadata: {name: builder, namespace: "{{ .Name }}"}}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: settings, namespace: team-a}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: settings, namespace: team-a}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: edit}
subjects: [{kind: ServiceAccount, name: settings, namespace: team-a}]
---
apiVersion: witgate.dev/v1alpha1
kind: WasmTemplate
metadata: {name: settings, namespace: team-a}
spec:
  serviceAccountName: settings
  source:
    jinja: "{apiVersion: v1, kind: ConfigMap, metadata: {name: settings}, data: {team: {{ subject.metadata.name }} }}"
