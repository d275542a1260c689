package flex

import (
	"context"

	"stowage/driver/pool"
)

// Fill is provision, with its JSON, for a volume that appears only once fill has written its files. See [engine.Engine.Fill].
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
	return c.made(v).Volume, nil
}
