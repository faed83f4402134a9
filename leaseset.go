package oncekey

import (
	"maps"
	"slices"
	"sync"
	"time"
)

// armEvery is how long a new lease may go without a timer of its own. Most end
// sooner, and starting a timer wakes an idle thread.
const armEvery = 50 * time.Millisecond

// leaseSet holds a store's live leases.
type leaseSet struct {
	mu     sync.Mutex          // guards the rest
	young  map[*lease]struct{} // not nil while arming is due
	armed  map[*lease]struct{}
	closed bool
}

// add reports false if the set is closed.
func (s *leaseSet) add(l *lease) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return false
	}
	if s.young == nil {
		s.young = map[*lease]struct{}{}
		time.AfterFunc(armEvery, s.arm)
	}
	s.young[l] = struct{}{}
	return true
}

func (s *leaseSet) arm() {
	s.mu.Lock()
	young := s.young
	if s.young = nil; s.armed == nil {
		s.armed = map[*lease]struct{}{}
	}
	maps.Copy(s.armed, young)
	s.mu.Unlock()
	for l := range young {
		l.arm()
	}
}

func (s *leaseSet) remove(l *lease) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.young, l)
	delete(s.armed, l)
}

func (s *leaseSet) close() []*lease {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.closed = true
	return slices.AppendSeq(slices.Collect(maps.Keys(s.young)), maps.Keys(s.armed))
}
