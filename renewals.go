package oncekey

import "sync"

const maxRenewers = 1024

// renewals runs due renewals on a bounded number of goroutines.
type renewals struct {
	mu      sync.Mutex // guards the rest
	due     []*lease
	workers int
}

func (r *renewals) add(l *lease) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.due = append(r.due, l)
	if r.workers < maxRenewers && l.store.life.spawn(r.work) {
		r.workers++
	}
}

func (r *renewals) work() {
	for l := r.next(); l != nil; l = r.next() {
		l.renew()
	}
}

func (r *renewals) next() *lease {
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.due) == 0 {
		r.due = nil
		r.workers--
		return nil
	}
	l := r.due[0]
	r.due[0], r.due = nil, r.due[1:]
	return l
}
