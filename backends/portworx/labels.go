//go:build !lite

package portworx

import (
	"log"
	"maps"
	"slices"
	"strings"

	"stowage/backends"
	"stowage/driver/host"
)

// These are keys of a volume's labels on the server.
const (
	poolLabel   = "stowage/pool"
	labelsLabel = "stowage/labels"

	// The server finds the volume's claim by these two.
	claimLabel     = "pvc"
	namespaceLabel = "namespace"

	// encryptionPrefix starts the annotations by which a claim names its own key.
	encryptionPrefix = "px/"
)

// locatorFor returns a new volume's name and labels. The class's labels win over the claim's, whose author is trusted less.
func (b backend) locatorFor(s backends.Spec, classLabels map[string]string) (_ locator, err error) {
	// The server would take that Secret's token to make the volume, but not to change its labels.
	if b.Settings["tokenFile"] == "" && s.ClaimAnnotations[tokenSecretName]+classLabels[tokenSecretName] != "" {
		return locator{}, backends.ErrInvalid.Errorf("a volume cannot have a token of its own, as %s asks; give the pool a tokenFile", tokenSecretName)
	}
	all := map[string]string{}
	for key, value := range s.ClaimLabels {
		if isReservedLabel(key) {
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
	setClaimLabels(all, s.Labels.Claim)
	all[poolLabel] = b.Pool
	all[labelsLabel], err = host.EncodeLabels(s.Labels)
	return locator{Name: s.Key, Labels: all}, err
}

func setClaimLabels(labels map[string]string, claim string) {
	if namespace, name, found := strings.Cut(claim, "/"); found {
		labels[namespaceLabel], labels[claimLabel] = namespace, name
	}
}

// isReservedLabel reports whether the server would read a label as a parameter, or as the name of a claim or a Secret.
func isReservedLabel(key string) bool {
	others := []string{claimLabel, namespaceLabel, "size", "ephemeral", "token", "token_secret", "token_secret_namespace", "csi_mount_options"}
	return slices.Contains(others, key) || strings.HasPrefix(key, encryptionPrefix) || strings.HasPrefix(key, "SECRET_") ||
		append(specOptions(), inTreeOptions()...).Has(backends.Option{Name: key})
}
