package adopt

import (
	"cmp"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation"

	"stowage/backends"
	"stowage/driver/pool"
)

// secret is the Secret of an old PV. The new PV cannot refer to it, because the kubelet gives
// a FlexVolume driver only a Secret whose type is the driver's name. adopt reads no Secret
// itself, so the pool's file has the command that copies it into the pool's credentials.
type secret struct {
	namespace, name string

	// file is its name among the pool's credentials.
	file string

	// output follows `kubectl get -o` in the command, and prints that file's content.
	output string

	// hasUser is true if the Secret also says who signs in. Two such Secrets need two pools.
	hasUser bool
}

// newSecret looks where the kubelet did: in the pod's namespace, unless the PV names another.
func newSecret(ref *corev1.SecretReference, claimNamespace, file, output string) *secret {
	return &secret{namespace: cmp.Or(ref.Namespace, claimNamespace), name: ref.Name, file: file, output: output}
}

// advice returns the comment for the pool's file.
func (s secret) advice(poolName string) (string, error) {
	// The API server does not check these names, and the operator pastes them into a shell.
	if len(validation.IsDNS1123Subdomain(s.name)) > 0 || s.namespace != "" && !pool.IsDNSLabel(s.namespace) {
		return "", backends.ErrInvalid.Errorf("its secretRef, %s, cannot name a Secret", backends.Quote(s.namespace+"/"+s.name))
	}
	return fmt.Sprintf("# Once the manifests are applied, give the pool its %s:\n"+
		"#   kubectl -n %s get secret %s -o %s | kubectl -n stowage create secret generic %s --from-file=%[1]s=/dev/stdin\n",
		s.file, cmp.Or(s.namespace, "NAMESPACE"), s.name, s.output, pool.Provisioner(poolName)), nil
}
