{{- if .Values.networkPolicy.enabled }}
{{- if not .Values.networkPolicy.from }}
{{- fail "networkPolicy.from must name the API servers' addresses, or no admission request could arrive" }}
{{- end }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "witgate.metadata" (list . "witgate") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "witgate.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{protocol: TCP, port: https}]
      from:
        - podSelector:
            matchLabels:
              {{- include "witgate.selector" . | nindent 14 }}
        {{- toYaml .Values.networkPolicy.from | nindent 8 }}
{{- end }}
