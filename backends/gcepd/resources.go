//go:build !lite

package gcepd

// These are the fields of Compute Engine's resources that the backend sends or reads.

type diskResource struct {
	Name                  string            `json:"name,omitempty"`
	Description           string            `json:"description,omitempty"`
	Type                  string            `json:"type,omitempty"`
	Labels                map[string]string `json:"labels,omitempty"`
	LabelFingerprint      string            `json:"labelFingerprint,omitempty"`
	SizeGb                int64             `json:"sizeGb,omitempty,string"`
	ProvisionedIops       int64             `json:"provisionedIops,omitempty,string"`
	ProvisionedThroughput int64             `json:"provisionedThroughput,omitempty,string"`

	// The service sets these.
	Zone   string   `json:"zone,omitempty"`
	Status string   `json:"status,omitempty"`
	Users  []string `json:"users,omitempty"`
}

type instanceResource struct {
	MachineType string         `json:"machineType"`
	Disks       []attachedDisk `json:"disks"`
}

type attachedDisk struct {
	Source     string `json:"source"`
	DeviceName string `json:"deviceName"`
	Mode       string `json:"mode"`
}

// operation is a change that may still be under way.
type operation struct {
	Name       string `json:"name"`
	Zone       string `json:"zone"`
	Status     string `json:"status"`
	HTTPStatus int    `json:"httpErrorStatusCode"`
	Error      *struct {
		Errors []struct {
			Code    string `json:"code"`
			Message string `json:"message"`
		} `json:"errors"`
	} `json:"error"`
}

// aggregatedList is one page of the disks or the instances of all zones.
type aggregatedList struct {
	// Items is keyed by scope, such as "zones/europe-west1-b".
	Items map[string]struct {
		Disks     []diskResource     `json:"disks"`
		Instances []instanceResource `json:"instances"`
		Warning   *struct {
			Code string `json:"code"`
		} `json:"warning"`
	} `json:"items"`
	Unreachables  []string `json:"unreachables"`
	NextPageToken string   `json:"nextPageToken"`
}
