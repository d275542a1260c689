package flex

import (
	"context"

	"stowage/driver/pool"
)

// Fill is the verb provision for a volume that must not appear until fill has written its files. options is that verb's
// JSON. See [engine.Engine.Fill].
func Fill(ctx context.Context, p pool.Pool, options string, fill func(ctx context.Context, dir string) error) (*Volume, error) {
	verb, _ := findVerb("provision")
	c, err := verb.prepare(p, []string{options})
	if err != nil {
		return nil, err
	}
	v, err := c.engine.Fill(ctx, c.request, fill)
	if err != nil {
		return nil, err
	}
	return c.volumeReply(v).Volume, nil
}
