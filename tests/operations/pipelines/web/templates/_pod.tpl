{{- define "web.container" -}}
name: app
image: {{ .Values.image }}
{{- end }}
