{{- /* For `helm test`. It lacks the replicas' labels, or the Service would send it requests. */}}
apiVersion: v1
kind: Pod
metadata:
  name: witgate-test
  namespace: {{ .Release.Namespace | quote }}
  annotations:
    helm.sh/hook: test
spec:
  serviceAccountName: witgate
  enableServiceLinks: false
  restartPolicy: Never
  {{- include "witgate.pod" . | nindent 2 }}
  containers:
    - name: test
      {{- include "witgate.container" . | nindent 6 }}
      # A Service gets its routes some time after its Pods are ready, which is all that `helm install --wait` awaits.
      args: [status, --controller, --wait=60]
      resources: {{ toJson .Values.resources }}
