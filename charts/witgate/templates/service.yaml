apiVersion: v1
kind: Service
metadata:
  {{- include "witgate.metadata" (list . "witgate") | nindent 2 }}
spec:
  selector:
    {{- include "witgate.selector" . | nindent 4 }}
  ports:
    - {name: https, protocol: TCP, port: {{ .Values.service.port }}, targetPort: https}
