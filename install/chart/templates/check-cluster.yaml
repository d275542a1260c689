{{- /*
Fails, before anything has changed, an upgrade that would leave the cluster half upgraded. This creates no object.
With no cluster to ask, as in `helm template`, lookup finds nothing.
*/}}
{{- $namespace := include "stowage.namespace" . }}
{{- $pools := (include "stowage.pools" . | fromJson).all }}

{{- /* Helm removes only what it wrote itself, so anything that kubectl wrote and the chart omits would remain. */}}
{{- range $namespace := list $namespace "stowage" | uniq }}
  {{- $configMap := lookup "v1" "ConfigMap" $namespace "stowage-pools" }}
  {{- if not (dig "metadata" "annotations" "meta.helm.sh/release-name" "" $configMap) }}
    {{- $missing := keys ($configMap.data | default dict) | sortAlpha }}
    {{- range $pools }}
      {{- $missing = without $missing (print .name ".yaml") }}
    {{- end }}
    {{- with $missing }}
      {{- fail (printf "the cluster has pools that the values leave out: %s. Add them to `pools`; `kubectl -n %s get configmap stowage-pools -o yaml` shows them" (join ", " . | replace ".yaml" "") $namespace) }}
    {{- end }}
  {{- end }}
{{- end }}

{{- range $pool := $pools }}
  {{- range $name := list .class (and .csi (print .class "-csi")) | compact }}
    {{- $class := lookup "storage.k8s.io/v1" "StorageClass" "" $name }}
    {{- if and $class (or (ne $class.reclaimPolicy $.Values.reclaimPolicy) (ne $class.volumeBindingMode $pool.binding)) }}
      {{- fail (printf "the StorageClass %s has %s and %s, which Kubernetes cannot change to %s and %s. Run `kubectl delete storageclass %[1]s`, which touches no volume, and try again" $name $class.reclaimPolicy $class.volumeBindingMode $.Values.reclaimPolicy $pool.binding) }}
    {{- end }}
  {{- end }}
  {{- $driver := and .csi (lookup "storage.k8s.io/v1" "CSIDriver" "" (print .name ".stowage")) }}
  {{- if and $driver (ne $driver.spec.attachRequired .attaches) }}
    {{- fail (printf "pool %q changes its way to attach, which Kubernetes cannot change in a CSIDriver. Stop its pods, run `kubectl delete csidriver %[1]s.stowage`, and try again" .name) }}
  {{- end }}
{{- end }}

{{- /* Last, so that the agents are deleted only once nothing else is in the way. */}}
{{- range $namespace := list $namespace "stowage" | uniq }}
  {{- $daemonSet := lookup "apps/v1" "DaemonSet" $namespace "stowage" }}
  {{- if and $daemonSet (not (dig "metadata" "annotations" "meta.helm.sh/release-name" "" $daemonSet)) }}
    {{- fail (printf "the DaemonSet %s/stowage was not made by Helm, which would leave its old probes and ports in place. Run `kubectl -n %[1]s delete daemonset stowage`, which disturbs no pod that has a volume, and then `helm install` with `--take-ownership --server-side=false`" $namespace) }}
  {{- end }}
{{- end }}
