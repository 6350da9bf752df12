{{/* Where and as whom the image runs. */}}
{{- define "witgate.pod" -}}
{{- $security := .Values.podSecurityContext }}
{{- if .Capabilities.APIVersions.Has "security.openshift.io/v1" }}
{{- /* Its restricted constraints refuse the default user, and assign one where there is none. */}}
{{- range $field := list "runAsUser" "runAsGroup" }}
{{- if eq (dig $field 0 ($security | default dict) | int) 65532 }}
{{- $security = omit $security $field }}
{{- end }}
{{- end }}
{{- end }}
securityContext: {{ toJson $security }}
{{- range $field := list "priorityClassName" "nodeSelector" "tolerations" }}
{{- with get $.Values $field }}
{{ $field }}: {{ toJson . }}
{{- end }}
{{- end }}
{{- with include "witgate.affinity" . | fromJson }}
affinity: {{ toJson . }}
{{- end }}
{{- with .Values.image.pullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- end }}

{{/* The value `affinity`. A node needs to meet only one of its terms, so each also asks for the image's architectures. */}}
{{- define "witgate.affinity" -}}
{{- $affinity := deepCopy (.Values.affinity | default dict) }}
{{- if and .Values.image.architectures (not (hasKey (.Values.nodeSelector | default dict) "kubernetes.io/arch")) }}
{{- $architecture := dict "key" "kubernetes.io/arch" "operator" "In" "values" .Values.image.architectures }}
{{- $required := "requiredDuringSchedulingIgnoredDuringExecution" }}
{{- $nodes := get $affinity "nodeAffinity" | default dict }}
{{- $terms := dig $required "nodeSelectorTerms" (list dict) $nodes }}
{{- range $terms }}
{{- $_ := set . "matchExpressions" (append (.matchExpressions | default list) $architecture) }}
{{- end }}
{{- $_ := set $affinity "nodeAffinity" (set $nodes $required (dict "nodeSelectorTerms" $terms)) }}
{{- end }}
{{- toJson $affinity }}
{{- end }}

{{- define "witgate.container" -}}
{{- with .Values.image -}}
{{- $version := .digest | empty | ternary (printf ":%s" (.tag | default $.Chart.AppVersion)) (printf "@%s" .digest) -}}
image: {{ print .repository $version | quote }}
imagePullPolicy: {{ .pullPolicy }}
{{- end }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}
