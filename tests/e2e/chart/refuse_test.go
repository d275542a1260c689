//go:build e2e

package chart

import (
	"testing"

	"github.com/stretchr/testify/require"
)

// requireCause looks past the command line, with which the error starts.
func requireCause(t *testing.T, err error, cause string) {
	t.Helper()
	require.Error(t, err, cause)
	require.Regexp(t, `(?s)exit status 1: .*`+cause, err.Error())
}

func TestBothWaysRefuseABadPool(t *testing.T) {
	for cause, pools := range map[string][]string{
		"give each pool its own name":  {"{name: a, backend: image}", "{name: a, backend: dir}"},
		`"imag" is not one of .*image`: {"{name: a, backend: imag}"},
		"the class stowage-a-csi":      {"{name: a, backend: image, csi: true}", "{name: a-csi, backend: dir}"},
		"csi":                          {"{name: a, backend: image, csi: perhaps}"},
		"needs monitors":               {"{name: a, backend: rbd}"},
		"keepFree":                     {"{name: a, backend: image, settings: {keepFre: 1Gi}}"},
		"fsType":                       {"{name: a, backend: image, settings: {fsType: xfs}}"},
		"remove the key":               {"{name: a, backend: dir, attach: controller}"},
		"Fast":                         {"{name: Fast, backend: image}"},
		"backend":                      {"{name: a}"},
		"rooot":                        {"{name: a, backend: image, rooot: /a}"},
		"root":                         {"{name: a, backend: image, root: mnt}"},
		"timeout":                      {"{name: a, backend: image, timeout: 90}"},
		"nodes":                        {"{name: a, backend: image, nodes: [node1]}"},
		"maxSize":                      {"{name: a, backend: image, inline: {maxSize: 5GB}}"},
		"passwordFile":                 {"{name: a, backend: image, backup: {repository: /a}}"},
		"repository":                   {"{name: a, backend: image, backup: {repository: a, passwordFile: b}}"},
		"every":                        {"{name: a, backend: image, backup: {repository: /a, passwordFile: b, every: 1d}}"},
		"dayly":                        {"{name: a, backend: image, backup: {repository: /a, passwordFile: b, keep: {dayly: 7}}}"},
		"maxTotal":                     {"{name: a, backend: image, inline: {maxTotal: 50}}"},
	} {
		_, err := template(t, withPools("", pools))
		requireCause(t, err, cause)
		_, err = manifests(t, pools, "")
		requireCause(t, err, cause)
	}
}

func TestTheChartRefusesABadValue(t *testing.T) {
	for values, cause := range map[string]string{
		"defaultClass: stowage-local":                       "not the name of a pool; give one of: local",
		"resources: {limits: {memory: 32Mi}}":               "memory limit 32Mi is below the request 48Mi",
		"resources: {limits: {cpu: 0.005}}":                 "cpu limit 0.005 is below the request 10m",
		"resources: {requests: {memory: 48m}}":              "/resources/requests/memory",
		"resources: {request: {}}":                          "'request' not allowed",
		"imag: a":                                           "'imag' not allowed",
		"image: {tag: a}":                                   "/image",
		"imagePullSecrets: [Bad]":                           "/imagePullSecrets/0",
		"namespace: a.b":                                    "/namespace",
		"pools: []":                                         "/pools",
		"port: 65536":                                       "/port",
		"reclaimPolicy: Recycle":                            "/reclaimPolicy",
		"kubeletDir: kubelet":                               "/kubeletDir",
		"pluginDir: plugins":                                "/pluginDir",
		"nodeSelector: {ssd: yes}":                          "/nodeSelector/ssd.*want string",
		"tolerations: [{effect: NoSchedule}]":               "/tolerations/0.*key",
		"tolerations: [{key: a, effect: Never}]":            "/tolerations/0/effect",
		"tolerations: [{operator: Exists, value: a}]":       "/tolerations/0/value",
		"podMonitor: {enable: true}":                        "'enable' not allowed",
		"podMonitor: {labels: {app.kubernetes.io/name: a}}": "always stowage",
	} {
		_, err := template(t, values)
		requireCause(t, err, cause)
	}
}
