package result

import (
	"cmp"
	"encoding"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"sync"

	"github.com/vmihailenco/msgpack/v5"
)

// shape is what can be said of a type without a value.
type shape struct {
	err  error // msgpack would drop its content
	open bool  // it is recursive or has an interface, so each value needs a look
}

var (
	shapes sync.Map // reflect.Type to shape

	// In the order that msgpack tries them.
	marshalers = []reflect.Type{
		reflect.TypeFor[msgpack.CustomEncoder](), reflect.TypeFor[msgpack.Marshaler](),
		reflect.TypeFor[encoding.BinaryMarshaler](), reflect.TypeFor[encoding.TextMarshaler](),
	}
	unmarshalers = []reflect.Type{
		reflect.TypeFor[msgpack.CustomDecoder](), reflect.TypeFor[msgpack.Unmarshaler](),
		reflect.TypeFor[encoding.BinaryUnmarshaler](), reflect.TypeFor[encoding.TextUnmarshaler](),
	}
)

// Check refuses a type that msgpack would store without its content.
func Check[T any]() error {
	if err := shapeOf(reflect.TypeFor[T]()).err; err != nil {
		return fmt.Errorf("a result of type %v would lose its content: %w", reflect.TypeFor[T](), err)
	}
	return nil
}

func shapeOf(t reflect.Type) shape {
	if known, ok := shapes.Load(t); ok {
		return known.(shape)
	}
	var s shape
	s.visit(t, map[reflect.Type]bool{})
	shapes.Store(t, s)
	return s
}

// visit keeps in seen whether a type is still being visited.
func (s *shape) visit(t reflect.Type, seen map[reflect.Type]bool) {
	if active, ok := seen[t]; ok {
		s.open = s.open || active
		return
	}
	if marshalsItself(t) {
		s.err = cmp.Or(s.err, checkMarshaler(t))
		return
	}
	seen[t] = true
	defer func() { seen[t] = false }()
	switch t.Kind() {
	case reflect.Interface:
		s.open = true
	case reflect.Map:
		s.visit(t.Key(), seen)
		s.visit(t.Elem(), seen)
	case reflect.Pointer, reflect.Slice, reflect.Array:
		s.visit(t.Elem(), seen)
	case reflect.Struct:
		if hidesAll(t) {
			s.err = cmp.Or(s.err, fmt.Errorf("%v has only unexported fields; export them, or add MarshalBinary and UnmarshalBinary", t))
		}
		for f := range t.Fields() {
			if stored(f) {
				s.err = cmp.Or(s.err, checkField(t, f))
				s.visit(f.Type, seen)
			}
		}
	}
}

func checkMarshaler(t reflect.Type) error {
	if !slices.ContainsFunc(unmarshalers, reflect.PointerTo(t).Implements) {
		return fmt.Errorf("%v can marshal itself but not unmarshal; add UnmarshalText or UnmarshalBinary", t)
	}
	if t.Kind() != reflect.Struct {
		return nil
	}
	fields := slices.DeleteFunc(slices.Collect(t.Fields()), func(f reflect.StructField) bool { return !stored(f) })
	for _, f := range fields {
		if f.Anonymous && len(fields) > 1 && marshalsItself(pointee(f.Type)) {
			return fmt.Errorf("%v embeds %v, whose marshaler leaves the other fields out; give that field a name", t, f.Type)
		}
	}
	return nil
}

func checkField(t reflect.Type, f reflect.StructField) error {
	switch {
	case f.Anonymous && !f.IsExported() && f.Type.Kind() == reflect.Pointer:
		return fmt.Errorf("%v embeds a pointer to the unexported %s, which can't be set; export it", t, f.Name)
	case omitsEmpty(f) && seemsAlwaysEmpty(f.Type):
		return fmt.Errorf("under omitempty, %v.%s would count as empty whatever it holds; drop the option, or use a pointer", t, f.Name)
	}
	return nil
}

// seemsAlwaysEmpty is msgpack's view of a struct whose state is unexported.
func seemsAlwaysEmpty(t reflect.Type) bool {
	return t.Kind() == reflect.Struct && hidesAll(t) && !t.Implements(reflect.TypeFor[interface{ IsZero() bool }]())
}

func pointee(t reflect.Type) reflect.Type {
	for t.Kind() == reflect.Pointer {
		t = t.Elem()
	}
	return t
}

func tag(f reflect.StructField) (name, options string) {
	name, options, _ = strings.Cut(cmp.Or(f.Tag.Get("msgpack"), f.Tag.Get("json")), ",")
	return name, options
}

func omitsEmpty(f reflect.StructField) bool {
	_, options := tag(f)
	return strings.Contains(options, "omitempty")
}

func marshalsItself(t reflect.Type) bool {
	return slices.ContainsFunc(marshalers, reflect.PointerTo(t).Implements)
}

// stored is false also for an embedded struct that adds nothing, such as a mutex.
func stored(f reflect.StructField) bool {
	name, _ := tag(f)
	if f.Anonymous && f.Type.Kind() == reflect.Struct && !marshalsItself(f.Type) && hidesAll(f.Type) {
		return false
	}
	return name != "-" && (f.IsExported() || f.Anonymous)
}

func hidesAll(t reflect.Type) bool {
	hidden := false
	for f := range t.Fields() {
		if stored(f) {
			return false
		}
		hidden = hidden || f.Type.Size() > 0 && (!f.IsExported() || f.Anonymous)
	}
	return hidden
}
