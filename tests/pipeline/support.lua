-- Small models and batches, and a run of them to compare with one rank's.
local ms = require "moonshard"
local t = require "tests.support"

local support = { LENGTH = 5, WIDTH = 8, VOCABULARY = 13 }

support.SCHEDULES = { "none", "gpipe", "1f1b", "interleaved", "zb-h1", "zb-v" }
support.CHUNKS = { interleaved = 2 }

-- A new table with the fields of all those given.
function support.merged(...)
  local all = {}
  for _, part in ipairs { ... } do
    for key, value in pairs(part) do
      all[key] = value
    end
  end
  return all
end

function support.gpt(layers, options)
  local sizes = { layers = layers, heads = 4, width = support.WIDTH, context = support.LENGTH, init_std = 0.2 }
  sizes.vocabulary, sizes.dropout, sizes.attention_dropout = support.VOCABULARY, 0.1, 0.1
  return ms.models.gpt(support.merged(sizes, options))
end

-- A key's bias has a gradient of zero, whose rounding errors Adam and LAMB would scale up to whole steps.
function support.has_gradient(name)
  return not name:find "key%.bias$"
end

function support.tokens(rows, seed, length)
  local shape = { rows, length or support.LENGTH }
  local labels = ms.randint(shape, { high = support.VOCABULARY, seed = seed + 100 })
  return {
    tokens = ms.randint(shape, { high = support.VOCABULARY, seed = seed }),
    labels = ms.where(labels:eq(4), -100, labels),
  }
end

-- With tp = pp = 1 and no batched feed, every rank computes the whole model as one rank would.
function support.whole(batch)
  local feeds = {}
  for name, tensor in pairs(batch) do
    feeds[name] = ms.unbatched(tensor)
  end
  return feeds
end

-- Every rank's copy of a parameter has the same bits. A rank that holds none is sent the first holder's.
function support.check_copies(trainer)
  for _, param in ipairs(trainer:params()) do
    local own = ms.cast(trainer.scope:find_var(param.name):get_tensor(), "float32")
    assert(own:bytes() == ms.broadcast(own):bytes(), param.name .. " differs from rank 0's copy")
  end
end

-- A step on each batch, then an evaluation of the first. Without a mesh, as on one rank.
function support.train(mesh, options, batches)
  ms.init(support.merged({ seed = 5 }, mesh))
  local defaults = { optimizer = ms.optim.sgd { lr = 0.1, clip = 1 } }
  local trainer <close> = ms.Trainer(support.merged(defaults, options))
  local feed = mesh and support.merged or support.whole
  local run = { losses = {}, norms = {}, gradients = {} }
  for i, batch in ipairs(batches) do
    local result = trainer:step(feed(batch))
    run.losses[i], run.norms[i] = result.loss, result.grad_norm
  end
  for _, spec in ipairs(trainer.trained) do
    run.gradients[spec.name] = trainer:grad(spec.name):totable()
  end
  table.insert(run.losses, trainer:evaluate(feed(batches[1])).loss)
  support.check_copies(trainer)
  return run
end

function support.same_run(got, expected, label)
  label = label and label .. ": " or ""
  t.close(got.losses, expected.losses, { atol = 1e-5 }, label .. "losses")
  t.close(got.norms, expected.norms, { rtol = 1e-4 }, label .. "norms")
  local floor = 1e-5 * expected.norms[#expected.norms] -- for gradients that are truly zero
  t.close(got.gradients, expected.gradients, { rtol = 1e-4, atol = floor }, label .. "gradients")
end

-- Trains `common` as on one rank, then on the mesh with each table of further options.
function support.compare(common, batches, mesh, variants)
  local expected = support.train(nil, common, batches)
  for i, options in ipairs(variants) do
    local label = ("variant %d (%s)"):format(i, options.schedule or "1f1b")
    support.same_run(support.train(mesh, support.merged(common, options), batches), expected, label)
  end
end

function support.each_schedule(options)
  local variants = {}
  for i, name in ipairs(support.SCHEDULES) do
    variants[i] = support.merged(options, { schedule = name, chunks = support.CHUNKS[name] })
  end
  return variants
end

return support
