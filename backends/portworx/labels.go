//go:build !lite

package portworx

import (
	"log"
	"maps"
	"slices"
	"strings"

	"github.com/libopenstorage/openstorage/api"

	"stowage/backends"
	"stowage/driver/host"
)

// Among a volume's labels on the server.
const (
	poolLabel   = "stowage/pool"
	labelsLabel = "stowage/labels"

	// By these the server finds the volume's claim.
	claimLabel     = "pvc"
	namespaceLabel = "namespace"

	// encryptionPrefix starts the annotations by which a claim names its own key.
	encryptionPrefix = "px/"
)

// locator lets the class's labels win over the claim's, whose author is trusted less.
func (b backend) locator(s backends.Spec, classLabels map[string]string) (_ *api.VolumeLocator, err error) {
	// The server would take that Secret's token to make the volume, but not to change its labels.
	if b.Settings["tokenFile"] == "" && s.ClaimAnnotations[tokenSecretName]+classLabels[tokenSecretName] != "" {
		return nil, backends.ErrInvalid.Errorf("a volume cannot have a token of its own, as %s asks; give the pool a tokenFile", tokenSecretName)
	}
	all := map[string]string{}
	for key, value := range s.ClaimLabels {
		if isInstruction(key) {
			log.Printf("volume %s does not get its claim's label %s, which Portworx would act on", s.Key, backends.Quote(key))
			continue
		}
		all[key] = value
	}
	for key, value := range s.ClaimAnnotations {
		// A claim may ask for encryption, but cannot refuse that of its class.
		if strings.HasPrefix(key, encryptionPrefix) && (key != "px/secure" || strings.EqualFold(value, "true")) {
			all[key] = value
		}
	}
	maps.Copy(all, classLabels)
	nameClaim(all, s.Labels.Claim)
	all[poolLabel] = b.Pool
	all[labelsLabel], err = host.EncodeLabels(s.Labels)
	return &api.VolumeLocator{Name: s.Key, VolumeLabels: all}, err
}

func nameClaim(labels map[string]string, claim string) {
	if namespace, name, found := strings.Cut(claim, "/"); found {
		labels[namespaceLabel], labels[claimLabel] = namespace, name
	}
}

// isInstruction is true of a label that the server would take for a parameter, a claim or a Secret.
func isInstruction(key string) bool {
	others := []string{claimLabel, namespaceLabel, api.SpecSize, api.SpecEphemeral, api.Token, api.TokenSecret, api.TokenSecretNamespace, api.SpecCSIMountOptions}
	return slices.Contains(others, key) || strings.HasPrefix(key, encryptionPrefix) || strings.HasPrefix(key, "SECRET_") ||
		append(specOptions(), inTreeOptions()...).Has(backends.Option{Name: key})
}
