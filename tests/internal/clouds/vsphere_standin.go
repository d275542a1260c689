package clouds

import (
	"github.com/vmware/govmomi/simulator"
	"github.com/vmware/govmomi/vim25/methods"
	"github.com/vmware/govmomi/vim25/soap"
	"github.com/vmware/govmomi/vim25/types"
)

// standIn answers in an object's place, with a task that has a fixed outcome.
type standIn struct {
	types.ManagedObjectReference
	result types.AnyType
	fault  types.BaseMethodFault
}

// replace also readdresses the call, or the simulator would prefer the object that it names.
func replace(m *simulator.Method, result types.AnyType, fault types.BaseMethodFault) *standIn {
	s := &standIn{m.This, result, fault}
	m.This.Value = "standIn"
	return s
}

func (s *standIn) run(ctx *simulator.Context) types.ManagedObjectReference {
	return simulator.CreateTask(s, "standIn", func(*simulator.Task) (types.AnyType, types.BaseMethodFault) { return s.result, s.fault }).Run(ctx)
}

func (s *standIn) SearchDatastoreTask(ctx *simulator.Context, _ *types.SearchDatastore_Task) soap.HasFault {
	return &methods.SearchDatastore_TaskBody{Res: &types.SearchDatastore_TaskResponse{Returnval: s.run(ctx)}}
}

func (s *standIn) CreateVirtualDiskTask(ctx *simulator.Context, _ *types.CreateVirtualDisk_Task) soap.HasFault {
	return &methods.CreateVirtualDisk_TaskBody{Res: &types.CreateVirtualDisk_TaskResponse{Returnval: s.run(ctx)}}
}

func (s *standIn) ReconfigVMTask(ctx *simulator.Context, _ *types.ReconfigVM_Task) soap.HasFault {
	return &methods.ReconfigVM_TaskBody{Res: &types.ReconfigVM_TaskResponse{Returnval: s.run(ctx)}}
}

func (s *standIn) ExtendVirtualDiskTask(ctx *simulator.Context, _ *types.ExtendVirtualDisk_Task) soap.HasFault {
	return &methods.ExtendVirtualDisk_TaskBody{Res: &types.ExtendVirtualDisk_TaskResponse{Returnval: s.run(ctx)}}
}

func (s *standIn) DeleteVirtualDiskTask(ctx *simulator.Context, _ *types.DeleteVirtualDisk_Task) soap.HasFault {
	return &methods.DeleteVirtualDisk_TaskBody{Res: &types.DeleteVirtualDisk_TaskResponse{Returnval: s.run(ctx)}}
}

//nolint:revive // the simulator finds the method by the API's spelling
func (s *standIn) QueryVirtualDiskUuid(*simulator.Context, *types.QueryVirtualDiskUuid) soap.HasFault {
	uuid, _ := s.result.(string)
	return &methods.QueryVirtualDiskUuidBody{Res: &types.QueryVirtualDiskUuidResponse{Returnval: uuid}}
}

// convertedPath asks govmomi's simulator, which keeps the UUIDs of a vSAN datastore's folders.
func convertedPath(ctx *simulator.Context, request *types.ConvertNamespacePathToUuidPath) string {
	body, _ := new(simulator.DatastoreNamespaceManager).ConvertNamespacePathToUuidPath(ctx, request).(*methods.ConvertNamespacePathToUuidPathBody)
	return body.Res.Returnval
}
