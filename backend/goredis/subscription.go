package goredis

import (
	"context"
	"errors"
	"os"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/oncekey/oncekey/backend"
	"github.com/oncekey/oncekey/internal/waiting"
)

const (
	pingAfter      = 15 * time.Second
	firstResub     = 50 * time.Millisecond
	maxResub       = 5 * time.Second
	unsubscribeFor = time.Second // go-redis can't interrupt a handshake with a silent server
)

// subscriptions are made for the first waiter and kept while the backend is open.
type subscriptions struct {
	all sync.Map // a ring shard's *redis.Client, or nil for the whole client, to *subscription

	mu    sync.Mutex // guards users
	users int
}

// subscription is one connection that hears the wake channel for all waiters.
type subscription struct {
	client  redis.UniversalClient
	channel string
	room    waiting.Room

	mu      sync.Mutex // guards the rest
	cancel  context.CancelFunc
	stopped chan struct{}
}

// subscription returns the one that hears of key. A cluster passes messages on
// to all its nodes; a ring's shards know nothing of each other.
func (b *Backend) subscription(key string) *subscription {
	var shard *redis.Client
	client := b.client
	if r, ok := client.(ring); ok {
		if shard, _ = r.GetShardClientForKey(key); shard == nil {
			return &subscription{} // no shard is up, and the call will say so
		}
		client = shard
	}
	s, ok := b.subs.all.Load(shard)
	if !ok {
		s, _ = b.subs.all.LoadOrStore(shard, &subscription{client: client, channel: b.channel})
	}
	return s.(*subscription)
}

func (ss *subscriptions) open() (done func()) {
	ss.mu.Lock()
	defer ss.mu.Unlock()
	ss.users++
	return sync.OnceFunc(func() {
		ss.mu.Lock()
		defer ss.mu.Unlock()
		if ss.users--; ss.users == 0 {
			for _, s := range ss.all.Range {
				s.(*subscription).stop()
			}
		}
	})
}

// start doesn't wait: until the server confirms, the room polls, and then it looks again.
func (s *subscription) start() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.cancel != nil || s.client == nil {
		return
	}
	ctx, cancel := context.WithCancel(context.Background())
	stopped := make(chan struct{})
	s.cancel, s.stopped = cancel, stopped
	go func() {
		defer close(stopped)
		for pause := firstResub; ; pause = min(2*pause, maxResub) {
			heard, err := s.listen(ctx)
			if heard {
				pause = firstResub
			}
			if errors.Is(err, redis.ErrClosed) {
				return
			}
			select {
			case <-time.After(pause):
			case <-ctx.Done():
				return
			}
		}
	}()
}

func (s *subscription) stop() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.cancel == nil {
		return
	}
	s.cancel()
	s.cancel = nil
	select {
	case <-s.stopped:
	case <-time.After(unsubscribeFor):
	}
}

// listen ends at the first failure, where go-redis would reconnect in silence
// and hide that messages were lost.
func (s *subscription) listen(ctx context.Context) (heard bool, err error) {
	pubsub := s.client.Subscribe(ctx, s.channel)
	hangUp := func() { _ = pubsub.Close() }
	defer hangUp()
	defer context.AfterFunc(ctx, hangUp)()
	defer s.room.SetHearing(false)
	for timeout := backend.Timeout; ; {
		msg, err := pubsub.ReceiveTimeout(ctx, timeout)
		if errors.Is(err, os.ErrDeadlineExceeded) && timeout == pingAfter {
			err, timeout = pubsub.Ping(ctx), backend.Timeout
		} else {
			timeout = pingAfter
		}
		if err != nil {
			return heard, err
		}
		switch msg := msg.(type) {
		case *redis.Subscription:
			heard = true
			s.room.SetHearing(true)
		case *redis.Message:
			s.wake(msg.Payload)
		}
	}
}

// wake takes a lock waiter's token as it is, and a record's ID as its key spells it.
func (s *subscription) wake(payload string) {
	var topic waiting.Topic
	if len(payload) == len(topic) {
		s.room.Wake(waiting.Topic([]byte(payload)))
	} else if id, ok := parseDigest(payload); ok {
		s.room.Wake(waiting.Topic(id))
	}
}
