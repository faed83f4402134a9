package backend

import "time"

// LockRequest asks for a lock. Locks and records never collide.
type LockRequest struct {
	Name  Digest
	Token Token
	Lease time.Duration   // the lock is free this long after its grant or last renewal
	Wait  time.Duration   // 0: try once
	Stop  <-chan struct{} // closing it ends the wait with ErrBusy
}

// Grant is a lock that was acquired.
type Grant struct {
	// Fence is greater than that of every earlier holder of the name.
	Fence int64
	// Sent is a local time from before the engine started the lease.
	Sent time.Time
	// Valid is how long the grant, and each renewal, can be trusted from its
	// sending: the lease, or less where the lock also depends on a session.
	Valid time.Duration
}
