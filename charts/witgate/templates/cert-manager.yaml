{{- if .Values.certificates.certManager.enabled }}
{{- $issuer := .Values.certificates.certManager.issuerRef }}
{{- if not $issuer }}
{{- $issuer = dict "name" "witgate" }}
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  {{- include "witgate.metadata" (list . "witgate") | nindent 2 }}
spec:
  selfSigned: {}
{{- end }}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  {{- include "witgate.metadata" (list . "witgate") | nindent 2 }}
spec:
  secretName: witgate-tls
  commonName: witgate
  dnsNames: [{{ printf "witgate.%s.svc" .Release.Namespace | quote }}]
  duration: {{ .Values.certificates.lifetime | quote }}
  usages: [digital signature, server auth, client auth]
  privateKey: {algorithm: ECDSA, rotationPolicy: Always}
  issuerRef: {{ toJson $issuer }}
{{- end }}
