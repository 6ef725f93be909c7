package recipes

import (
	"context"
	"maps"
	"net/http"

	"github.com/gin-gonic/gin"
)

// Gin adapts the result of httplimit.Middleware to gin.
//
// A key or cost function reads what c.Set stored with r.Context().Value.
//
// A handler that calls c.Error or c.Abort and writes no response gets no refund,
// because an outer middleware has yet to choose its status.
func Gin(limit func(http.Handler) http.Handler) gin.HandlerFunc {
	return func(c *gin.Context) {
		admitted, isStatusUnknown := false, false
		defer func() {
			if isStatusUnknown {
				_ = recover()
			}
		}()
		request := c.Request
		if len(c.Keys) > 0 {
			request = request.WithContext(ginValues{request.Context(), maps.Clone(c.Keys)})
		}
		limit(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			admitted, c.Request = true, r
			c.Next()
			if isStatusUnknown = !c.Writer.Written() && (len(c.Errors) > 0 || c.IsAborted()); isStatusUnknown {
				panic(http.ErrAbortHandler) // skips WithRefund, and is recovered above
			}
			w.WriteHeader(c.Writer.Status()) // gin's handlers bypass w, and WithRefund needs the status
		})).ServeHTTP(c.Writer, request)
		if !admitted {
			c.Abort()
		}
	}
}

// ginValues adds a copy of gin's keys to a context, which can outlive the pooled gin.Context.
type ginValues struct {
	context.Context
	values map[any]any
}

func (c ginValues) Value(key any) any {
	if value, ok := c.values[key]; ok {
		return value
	}
	return c.Context.Value(key)
}
