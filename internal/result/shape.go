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

	marshalers = []reflect.Type{
		reflect.TypeFor[msgpack.CustomEncoder](), reflect.TypeFor[msgpack.Marshaler](),
		reflect.TypeFor[encoding.BinaryMarshaler](), reflect.TypeFor[encoding.TextMarshaler](),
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
	if active, ok := seen[t]; ok || marshalsItself(t) {
		s.open = s.open || active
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
				s.visit(f.Type, seen)
			}
		}
	}
}

func marshalsItself(t reflect.Type) bool {
	return slices.ContainsFunc(marshalers, reflect.PointerTo(t).Implements)
}

// stored is false also for an embedded struct that adds nothing, such as a mutex.
func stored(f reflect.StructField) bool {
	name, _, _ := strings.Cut(cmp.Or(f.Tag.Get("msgpack"), f.Tag.Get("json")), ",")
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

// checkValue looks into the parts of a value that its type leaves open.
func checkValue(v reflect.Value, depth int) (err error) {
	switch s := shapeOf(v.Type()); {
	case !s.open || s.err != nil:
		return s.err
	case depth > maxDepth:
		return errTooDeep
	}
	switch v.Kind() {
	case reflect.Interface, reflect.Pointer:
		if v.IsNil() || v.Type() == reflect.TypeFor[error]() { // an error is stored as its text
			return nil
		}
		if v.Kind() == reflect.Interface && v.NumMethod() > 0 {
			return fmt.Errorf("nothing can be decoded into the interface %v", v.Type())
		}
		return checkValue(v.Elem(), depth+1)
	case reflect.Slice, reflect.Array:
		for i := 0; i < v.Len() && err == nil; i++ {
			err = checkValue(v.Index(i), depth+1)
		}
	case reflect.Map:
		for i := v.MapRange(); err == nil && i.Next(); {
			err = cmp.Or(checkValue(i.Key(), depth+1), checkValue(i.Value(), depth+1))
		}
	case reflect.Struct:
		for i := 0; i < v.NumField() && err == nil; i++ {
			if stored(v.Type().Field(i)) {
				err = checkValue(v.Field(i), depth+1)
			}
		}
	}
	return err
}
