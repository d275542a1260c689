{{- $pools := include "stowage.pools" . | fromJson }}
{{- $port := int .Values.port }}
apiVersion: apps/v1
kind: DaemonSet
{{ include "stowage.metadata" (dict "root" . "name" "stowage") }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: stowage}
  template:
    metadata:
      labels: {app.kubernetes.io/name: stowage}
      annotations:
        stowage/pools: {{ toJson .Values.pools | sha256sum | toJson }}
        prometheus.io/scrape: "true"
        prometheus.io/port: "{{ $port }}"
    spec:
      serviceAccountName: stowage
      priorityClassName: system-node-critical
      {{- with .Values.nodeSelector }}
      nodeSelector: {{ toJson . }}
      {{- end }}
      {{- with .Values.tolerations }}
      tolerations: {{ toJson . }}
      {{- end }}
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - {{ kindIs "string" . | ternary (dict "name" .) . | toJson }}
        {{- end }}
      {{- end }}
      # If the container is killed during a clone, the process that thaws the source must outlive it.
      hostPID: true
      {{- if $pools.shared }}
      # Use the node's network, so that the driver reaches storage servers as it does when the kubelet calls it.
      hostNetwork: true
      {{- end }}
      containers:
        - name: stowage
          image: {{ toJson .Values.image }}
          imagePullPolicy: IfNotPresent
          args:
            - node
            - --listen=:{{ $port }}
            - --pool-dir=/etc/stowage/pools
            {{- with .Values.pluginDir }}
            - {{ print "--plugin-dir=" . | toJson }}
            {{- end }}
            {{- with .Values.kubeletDir }}
            - {{ print "--kubelet-dir=" . | toJson }}
            {{- end }}
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - {name: STOWAGE_HOST_ROOT, value: /host}
            {{- with .Values.pluginDir }}
            - {name: STOWAGE_PLUGIN_DIR, value: {{ toJson . }}}
            {{- end }}
          {{- if not $pools.shared }}
          # Declare no port on the node's network. It would be a host port, for which the agent would preempt other pods.
          ports: [{name: metrics, containerPort: {{ $port }}}]
          {{- end }}
          # The probe runs a command and does not use HTTP, since another process may have taken the port.
          startupProbe: {exec: {command: [/stowage-kube, ready]}, periodSeconds: 2, timeoutSeconds: 5, failureThreshold: 900}
          resources:
            {{- range $kind, $amounts := .Values.resources }}
            {{- with $amounts }}
            {{ $kind }}:
              {{- range $name, $amount := . }}
              {{ $name }}: {{ include "stowage.text" $amount | toJson }}
              {{- end }}
            {{- end }}
            {{- end }}
          securityContext: {privileged: true, readOnlyRootFilesystem: true}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            # Mounts propagate in both directions: gc must see the kubelet's mounts, and the node must see gc's unmounts.
            - {name: host, mountPath: /host, mountPropagation: Bidirectional}
            - {name: pools, mountPath: /etc/stowage/pools, readOnly: true}
            - {name: run, mountPath: /run/stowage}
            {{- range $pools.all }}
            - {name: secret-{{ .name }}, mountPath: /etc/stowage/credentials/{{ .name }}, readOnly: true}
            {{- end }}
      volumes:
        - {name: host, hostPath: {path: /}}
        - {name: pools, configMap: {name: stowage-pools}}
        - {name: run, emptyDir: {}}
        {{- range $pools.all }}
        - {name: secret-{{ .name }}, secret: {secretName: {{ .class }}, optional: true, defaultMode: 256}}
        {{- end }}
