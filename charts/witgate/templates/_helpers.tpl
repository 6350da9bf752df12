{{/* Names are fixed: witgate's kinds and webhooks exist once in a cluster. */}}

{{- define "witgate.selector" -}}
app.kubernetes.io/name: witgate
{{- end }}

{{- define "witgate.labels" -}}
{{ include "witgate.selector" . }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service | quote }}
{{- end }}

{{/* The metadata of a cluster-scoped object. Takes (list $ name). */}}
{{- define "witgate.clusterMetadata" -}}
name: {{ index . 1 }}
labels:
  {{- include "witgate.labels" (index . 0) | nindent 2 }}
{{- end }}

{{/* The metadata of an object in the release's namespace. Takes (list $ name). */}}
{{- define "witgate.metadata" -}}
namespace: {{ (index . 0).Release.Namespace | quote }}
{{ include "witgate.clusterMetadata" . }}
{{- end }}

{{/* Gives a ServiceAccount a ClusterRole. Takes (list $ role account). */}}
{{- define "witgate.binding" -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "witgate.clusterMetadata" . | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ index . 1 }}}
subjects:
  - {kind: ServiceAccount, name: {{ index . 2 }}, namespace: {{ (index . 0).Release.Namespace | quote }}}
{{- end }}

{{/* witgate's own namespace is always exempt, or a policy could stop the Pods that would evaluate it. */}}
{{- define "witgate.exemptNamespaces" -}}
{{ append .Values.webhook.exemptNamespaces .Release.Namespace | uniq | toJson }}
{{- end }}

{{/* The metadata of a webhook configuration. Takes (list $ name). */}}
{{- define "witgate.webhookMetadata" -}}
{{ include "witgate.clusterMetadata" . }}
annotations:
  # AKS would otherwise add to each namespaceSelector, so that a label exempts a namespace and Helm meets a conflict.
  admissions.enforcer/disabled: "true"
{{- end }}

{{/* YAML reads an unquoted off as false. */}}
{{- define "witgate.gatekeeperMode" -}}
{{ .Values.gatekeeper.mode | default "off" }}
{{- end }}

{{- define "witgate.ncoMode" -}}
{{ .Values.nco.mode | default "off" }}
{{- end }}

{{/* The API groups of Gatekeeper's that witgate serves. */}}
{{- define "witgate.gatekeeperGroups" -}}
{{- range list "templates" "constraints" "mutations" "expansion" "config" "syncset" "externaldata" }}
- {{ . }}.gatekeeper.sh
{{- end }}
{{- end }}

{{/* What all webhook entries share. The controller adds caBundle, and a path that follows from the entry's name. */}}
{{- define "witgate.webhook" -}}
admissionReviewVersions: [v1]
sideEffects: NoneOnDryRun
timeoutSeconds: {{ .Values.webhook.timeoutSeconds }}
clientConfig:
  service: {namespace: {{ .Release.Namespace | quote }}, name: witgate, port: {{ .Values.service.port }}}
{{- end }}

{{/* A match condition of the guard. Removing a finalizer must work with every replica down. */}}
{{- define "witgate.neverBlockDeletion" -}}
- name: never-block-deletion
  expression: >-
    request.operation != 'UPDATE' || !has(oldObject.metadata.deletionTimestamp)
    || object.metadata.generation != oldObject.metadata.generation
{{- end }}
