{{- define "vlmfarm.name" -}}
{{- $name := contains .Chart.Name .Release.Name | ternary .Release.Name (printf "%s-%s" .Release.Name .Chart.Name) -}}
{{- $name | trunc 55 | trimSuffix "-" -}}
{{- end -}}

{{/* These two take a list of the root context and the component's name. */}}
{{- define "vlmfarm.selector" -}}
app.kubernetes.io/name: {{ (first .).Chart.Name }}
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end -}}

{{- define "vlmfarm.labels" -}}
{{ include "vlmfarm.selector" . }}
app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end -}}

{{/* What every pod has. It takes a list of the root context and the values that place the pod. */}}
{{- define "vlmfarm.pod" -}}
{{- $values := (first .).Values -}}
# Service links would add VLMFARM_* variables of their own.
enableServiceLinks: false
automountServiceAccountToken: false
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  seccompProfile: {type: RuntimeDefault}
{{- with $values.serviceAccountName }}
serviceAccountName: {{ . | quote }}
{{- end }}
{{- with $values.image.pullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{ pick (last .) "nodeSelector" "tolerations" "affinity" | toYaml }}
volumes:
  - {name: tmp, emptyDir: {}}
  - name: data
    emptyDir: {{ with (last .).scratchSize }}{sizeLimit: {{ . | quote }}}{{ else }}{}{{ end }}
  {{- range $values.extraVolumes }}
  - {{ toJson . }}
  {{- end }}
{{- end -}}

{{/* What every container has. It takes a list of the root context and the image's target, and ends inside `env`. */}}
{{- define "vlmfarm.container" -}}
{{- $values := (first .).Values -}}
image: "{{ with $values.image.registry }}{{ . }}/{{ end }}vlmfarm-{{ last . }}:{{ $values.image.tag | default (first .).Chart.AppVersion }}"
imagePullPolicy: {{ $values.image.pullPolicy }}
resources: {{ (get $values (last .)).resources | toJson }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
volumeMounts:
  - {name: tmp, mountPath: /tmp}
  - {name: data, mountPath: /data}
  {{- range $values.extraVolumeMounts }}
  - {{ toJson . }}
  {{- end }}
envFrom:
  - secretRef: {name: {{ $values.existingSecret | quote }}}
env:
  {{- /* Named one by one, so that a pod cannot start without them and fall back on files of its own. */}}
  {{- range list "VLMFARM_DATABASE_URL" "VLMFARM_BROKER_URL" "VLMFARM_STORE_URL" }}
  - name: {{ . }}
    valueFrom:
      secretKeyRef: {name: {{ $values.existingSecret | quote }}, key: {{ . }}}
  {{- end }}
  - name: VLMFARM_SOURCE_ROOTS
    value: {{ join "," $values.sourceRoots | quote }}
  {{- range $name, $value := $values.env }}
  - name: {{ $name }}
    value: {{ kindIs "string" $value | ternary $value (toJson $value) | quote }}
  {{- end }}
{{- end -}}
