apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "witgate.metadata" (list . "witgate-reader") | nindent 2 }}
automountServiceAccountToken: false
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "witgate.clusterMetadata" (list . "witgate-reader") | nindent 2 }}
rules:
  # What requests refer to: the Pod of an exec, the workload of a scale, and the owners that a waiver names.
  - {apiGroups: [""], resources: [pods, replicationcontrollers], verbs: [get]}
  - {apiGroups: [apps], resources: [daemonsets, deployments, replicasets, statefulsets], verbs: [get]}
  - {apiGroups: [batch], resources: [cronjobs, jobs], verbs: [get]}
  - {apiGroups: [apiextensions.k8s.io], resources: [customresourcedefinitions], verbs: [get]}
  - {apiGroups: [witgate.dev], resources: [violationbaselines], verbs: [get]}
  {{- range .Values.readRules }}
  - {apiGroups: {{ toJson .apiGroups }}, resources: {{ toJson .resources }}, verbs: [get, list, watch]}
  {{- end }}
---
{{ include "witgate.binding" (list . "witgate-reader" "witgate-reader") }}
