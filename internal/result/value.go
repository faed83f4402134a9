package result

import (
	"cmp"
	"fmt"
	"reflect"
	"time"
)

// checkValue looks into the parts of a value that its type leaves open. Inside
// an interface the value is untyped: nothing will tell the decoder what it was.
func checkValue(v reflect.Value, untyped bool, depth int) (err error) {
	t := v.Type()
	switch s := shapeOf(t); {
	case s.err != nil || !s.open && !untyped:
		return s.err
	case depth > maxDepth:
		return errTooDeep
	case t == reflect.TypeFor[time.Time](): // msgpack has a type of its own for it
		return nil
	case marshalsItself(t):
		return fmt.Errorf("a %v inside an interface would come back as bytes", t)
	}
	switch v.Kind() {
	case reflect.Interface, reflect.Pointer:
		if v.IsNil() || t == reflect.TypeFor[error]() { // an error is stored as its text
			return nil
		}
		if v.Kind() == reflect.Interface && v.NumMethod() > 0 {
			return fmt.Errorf("nothing can be decoded into the interface %v", t)
		}
		return checkValue(v.Elem(), untyped || v.Kind() == reflect.Interface, depth+1)
	case reflect.Slice, reflect.Array:
		for i := 0; i < v.Len() && err == nil && (i == 0 || t.Elem().Kind() != reflect.Uint8); i++ {
			err = checkValue(v.Index(i), untyped, depth+1)
		}
	case reflect.Map:
		if untyped && t.Key().Kind() != reflect.String {
			return fmt.Errorf("a %v inside an interface needs string keys", t)
		}
		for i := v.MapRange(); err == nil && i.Next(); {
			err = cmp.Or(checkValue(i.Key(), untyped, depth+1), checkValue(i.Value(), untyped, depth+1))
		}
	case reflect.Struct:
		for f, value := range v.Fields() {
			if err != nil || !stored(f) {
				continue
			}
			if value.Kind() == reflect.Interface && !value.IsNil() && omitsEmpty(f) && isEmpty(value.Elem()) {
				return fmt.Errorf("under omitempty, the empty value in %v.%s would come back as nil", t, f.Name)
			}
			err = checkValue(value, untyped, depth+1)
		}
	}
	return err
}

func isEmpty(v reflect.Value) bool {
	if v.Kind() == reflect.Slice || v.Kind() == reflect.Map {
		return v.Len() == 0 && !v.IsNil()
	}
	return v.IsZero() && v.Kind() != reflect.Pointer
}
