// Osdserver is openstorage's own REST server, for the tests of the backend
// portworx. It is a module of its own, since the server builds only against old
// dependencies. It listens on every address and writes to /var/lib, so it
// belongs in a sandbox.
package main

import (
	"flag"
	"fmt"
	"io"
	"log"
	"os"
	"path/filepath"

	"github.com/libopenstorage/openstorage/api/server"
	"github.com/libopenstorage/openstorage/api/server/sdk"
	clustermanager "github.com/libopenstorage/openstorage/cluster/manager"
	"github.com/libopenstorage/openstorage/config"
	"github.com/libopenstorage/openstorage/pkg/auth"
	"github.com/libopenstorage/openstorage/pkg/role"
	"github.com/libopenstorage/openstorage/pkg/storagepolicy"
	"github.com/libopenstorage/openstorage/volume"
	volumedrivers "github.com/libopenstorage/openstorage/volume/drivers"
	"github.com/libopenstorage/secrets"
	"github.com/portworx/kvdb"
	"github.com/portworx/kvdb/mem"
)

const driverName = "pxd"

func main() {
	dir := flag.String("dir", "", "where the volumes are kept")
	port := flag.Uint("port", 9001, "the REST port; the next two are taken too")
	secret := flag.String("secret", "", `require JWTs from the issuer "test", signed with this`)
	flag.Parse()
	if err := serve(*dir, uint16(*port), *secret); err != nil {
		log.Fatal(err)
	}
	select {}
}

func serve(dir string, port uint16, secret string) error {
	database, err := kvdb.New(mem.Name, "openstorage", nil, nil, kvdb.LogFatalErrorCB)
	if err != nil {
		return err
	}
	c := &sdk.ServerConfig{
		Net: "tcp", Address: fmt.Sprint("127.0.0.1:", port+1), RestPort: fmt.Sprint(port + 2), Socket: filepath.Join(dir, "sdk.sock"),
		DriverName: driverName, Security: &sdk.SecurityConfig{}, AccessOutput: io.Discard, AuditOutput: io.Discard,
	}
	var api *sdk.Server
	for _, step := range []func() error{
		func() error { return kvdb.SetInstance(database) },
		func() error { return clustermanager.Init(config.ClusterConfig{ClusterId: "test", NodeId: "test"}) },
		func() error {
			return volumedrivers.Add(driverName, func(map[string]string) (volume.VolumeDriver, error) { return newDriver(dir) })
		},
		func() error { return volumedrivers.Register(driverName, nil) },
		func() (err error) { c.Cluster, err = clustermanager.Inst(); return err },
		func() (err error) { c.StoragePolicy, err = storagepolicy.Init(); return err },
		func() error { return requireTokens(c.Security, database, secret) },
		func() error { return secrets.SetInstance(tokenFiles{dir: dir}) },
		func() error { return os.RemoveAll(c.Socket) },
		func() (err error) { api, err = sdk.New(c); return err },
		func() error { return api.Start() },
	} {
		if err := step(); err != nil {
			return err
		}
	}
	server.OverrideSchedDriverName = driverName
	_, _, err = server.StartVolumeMgmtAPI(driverName, c.Socket, dir, port, secret != "", c.Security.Authenticators)
	return err
}

func requireTokens(security *sdk.SecurityConfig, database kvdb.Kvdb, secret string) error {
	if secret == "" {
		return nil
	}
	issuer, err := auth.NewJwtAuth(&auth.JwtAuthConfig{SharedSecret: []byte(secret)})
	if err != nil {
		return err
	}
	security.Authenticators = map[string]auth.Authenticator{"test": issuer}
	security.Role, err = role.NewSdkRoleManager(database)
	return err
}
