package glusterfs

import (
	"math"

	"stowage/backends"
	"stowage/backends/internal/clientoption"
)

// Kind describes the backend.
func Kind() backends.Kind {
	gid := backends.Between(1, math.MaxInt32)
	clientOption := clientoption.Named("acl", "selinux", "resolve-gids", "log-level", "volfile-server-port",
		"attribute-timeout", "entry-timeout", "negative-timeout", "direct-io-mode", "use-readdirp", "lru-limit", "reader-thread-count")
	return backends.Kind{
		Name:           name,
		Summary:        "A directory under a quota in a GlusterFS volume, on any number of nodes at once",
		Reach:          backends.ManyNodes,
		EnforcesSize:   true,
		KeepsOwnership: true,
		NeedsNetwork:   true,
		Options: backends.Options{
			{
				Name: "servers", Scope: backends.PoolScope, Locates: true, Required: true, List: true, Parse: backends.Word("-.:"),
				Help: "The servers' names or addresses; later ones stand in for the first",
			},
			{
				Name: "volume", Scope: backends.PoolScope, Locates: true, Parse: shareName,
				Help: "The GlusterFS volume to provision in. Without it the pool serves only existing storage",
			},
			{Name: "quota", Scope: backends.PoolScope, Default: "true", Parse: backends.ParseBool, Help: "Hold each volume to its size, and refuse to provision where that cannot be done"},
			{Name: "clientOptions", Scope: backends.PoolScope, List: true, Parse: clientOption, Help: "Options of the FUSE client, such as acl or log-level=INFO"},
			backends.RecursiveFSGroupOption,
			{Name: "gidMin", Scope: backends.ClassScope, Default: "2000", Parse: gid, Help: "The lowest group that a volume may get"},
			{Name: "gidMax", Scope: backends.ClassScope, Default: "2147483647", Parse: gid, Help: "The highest"},
			backends.ModeOption,

			backends.ReplacedBy("resturl", "volume"),
			backends.ReplacedBy("clusterid", "volume"),
			backends.Ignored("restauthenabled", noHeketi),
			backends.Ignored("restuser", noHeketi),
			backends.Ignored("restuserkey", noHeketi),
			backends.Ignored("secretName", noHeketi),
			backends.Ignored("secretNamespace", noHeketi),
			backends.Ignored("volumenameprefix", "a claim gets a directory, which is named by its key"),
			backends.Ignored("snapfactor", "a claim gets no bricks of its own"),
			backends.Ignored("customepnameprefix", "no Endpoints are made"),
			backends.Refused("volumetype", "a claim is as durable as the pool's GlusterFS volume; name one of that type in the setting volume, and remove the parameter", "none"),
			backends.Refused("volumeoptions", "a claim shares the pool's GlusterFS volume; run `gluster volume set` on that, and remove the parameter"),
		},
		New: newBackend,
	}
}

const noHeketi = "Stowage does not call Heketi"
