-- A mixture of experts through pretrain_gpt: its flags, its reports and its saves.
local ms = require "moonshard"
local t = require "tests.support"
local support = require "tests.models.support"
local column = support.column

local function config_of(flags)
  return ms.models.describe(ms.training.model(ms.training.parse(support.words(flags))))
end

t.test("Megatron's flags set the options that mean the same", function()
  for _, case in ipairs {
    { "", top_k = 2, expert_hidden = 512, renormalize = true, balance = "batch", balance_loss = 0.001, z_loss = 0 },
    { "--moe-router-topk 1 --moe-ffn-hidden-size 7", top_k = 1, expert_hidden = 7, renormalize = false },
    { "--moe-router-pre-softmax --moe-shared-expert-intermediate-size 9", renormalize = false, shared_hidden = 9 },
    { "--moe-router-pre-softmax --moe-router-score-function sigmoid", renormalize = true, router_score = "sigmoid" },
    { "--moe-router-load-balancing-type seq_aux_loss", balance = "sequence", balance_loss = 0.01 },
    { "--moe-router-load-balancing-type none --moe-z-loss-coeff 0.5", balance_loss = 0, z_loss = 0.5 },
    { "--moe-router-enable-expert-bias", bias_rate = 0.001, balance_loss = 0 },
    { "--moe-router-enable-expert-bias --moe-router-bias-update-rate 0.5", bias_rate = 0.5 },
    { "--moe-router-enable-expert-bias --moe-router-load-balancing-type aux_loss", balance_loss = 0.001 },
    { "--moe-layer-freq 3", dense_layers = { 2, 3 } },
    { "--moe-layer-freq [1,0,0,1]", dense_layers = { 2, 3 } },
    { "--moe-layer-freq ([0]*1+[1]*3)", dense_layers = { 1 } },
    { "--moe-layer-freq [0]+[1]+[0]*2", dense_layers = { 1, 3, 4 } },
    { "--moe-layer-freq ([1]+[0])*2", dense_layers = { 2, 4 } },
    {
      "--use-mcore-models --moe-router-load-balancing-type aux_loss --moe-aux-loss-coeff 1e-2 --moe-grouped-gemm "
        .. "--moe-token-dispatcher-type alltoall --overlap-param-gather --overlap-grad-reduce --no-load-optim "
        .. "--expert-model-parallel-size 1 --no-load-rng",
      balance_loss = 0.01,
    },
  } do
    local config = config_of("--num-experts 8 " .. case[1])
    for option, value in pairs(case) do
      t.equal(option == 1 and value or config[option], value, ("%s: %s"):format(case[1], option))
    end
  end
end)

t.test("flags that would have no effect, or cannot work, are refused", function()
  for flags, message in pairs {
    ["--moe-router-topk 2"] = "--moe-router-topk has no effect without experts; add --num-experts",
    ["--ep 2"] = "--ep 2 needs experts, and this model has none; use --ep 1, or give --num-experts",
    ["--num-experts 2 --moe-router-topk 3"] = "a token cannot choose 3 of 2 experts",
    ["--num-experts 2 --model yuan"] = "--num-experts asks for experts = 2, not none",
    ["--num-experts 2 --moe-router-bias-update-rate 0.1"] = "without --moe-router-enable-expert-bias",
    ["--num-experts 2 --moe-router-load-balancing-type none --moe-aux-loss-coeff 0.1"] = "leave one out",
    ["--num-experts 2 --moe-router-load-balancing-type sinkhorn"] = "seq_aux_loss",
    ["--num-experts 2 --moe-layer-freq 0"] = "for each of the 4 layers",
    ["--num-experts 2 --moe-layer-freq [0]*4"] = "for each of the 4 layers",
    ["--num-experts 2 --moe-layer-freq [1,11,0]"] = "for each of the 4 layers",
    ["--num-experts 2 --moe-layer-freq [1]*99999999999999999999"] = "for each of the 4 layers",
  } do
    t.fails(function()
      config_of(flags)
    end, message)
  end
end)

local MIXTURE = "--num-experts 6 --moe-ffn-hidden-size 10 --moe-aux-loss-coeff 0.01 --moe-z-loss-coeff 0.001 "
  .. "--moe-router-enable-expert-bias --global-batch-size 10 --micro-batch-size 3 --split 90,10 --eval-iters 1 "

t.test("a run reports its loads, and resumes exactly without the flags that shaped it", function()
  local data, folder = " --train-iters 4 --data-path " .. support.text_file(), t.path()
  local runs, stdout, stderr = support.train(1, {
    MIXTURE .. data,
    MIXTURE .. data .. " --exit-interval 2 --save " .. folder,
    "--global-batch-size 10 --micro-batch-size 3 --split 90,10 --eval-iters 1 --load " .. folder .. data,
  })
  t.contains(stdout, "model: gpt, with 2 of 6 experts for each token", " left  balance_loss 1.0000  load_max ")
  t.contains(stderr, "aux_loss uses the experts' loads of the previous step")
  for _, key in ipairs { "loss", "grad_norm", "balance_loss", "load_min" } do
    t.equal(column(runs[3], key), { table.unpack(column(runs[1], key), 3) }, key)
  end
  local counts = ms.tensor(runs[1][4].expert_counts["block2.mlp"])
  t.equal({ counts.shape, counts:sum():item() }, { { 6 }, 2 * 10 * 13 })
  t.equal(runs[3].validations, runs[1].validations)
  t.fails(function()
    config_of("--moe-router-topk 1 --load " .. folder)
  end, "--moe-router-topk asks for top_k = 1, not 2")
  t.equal(config_of("--moe-aux-loss-coeff 0 --load " .. folder).balance_loss, 0)
end)

t.test("--ep does not advise giving experts to a loaded model", function()
  local folder = t.path()
  support.train(1, { "--train-iters 1 --eval-iters 0 --data-path " .. support.text_file() .. " --save " .. folder })
  local _, message = pcall(config_of, "--ep 2 --load " .. folder)
  t.equal(message:match "this model has none.*", "this model has none; use --ep 1")
end)

t.test("each layout gives one rank's run, balancing loss included", { slow = true }, function()
  local common = MIXTURE .. "--train-iters 20 --optimizer sgd --lr 0.2 --init-method-std 0.2 --data-path "
  common = common .. support.text_file() .. " "
  local layouts = { "--ep 2 --tp 2 --sequence-parallel", "--ep 2 --pp 2 --checkpoint-activations", "--cp 2 --fsdp" }
  local wanted, flags = support.train(1, { common })[1], {}
  for i, layout in ipairs(layouts) do
    flags[i] = common .. layout
  end
  for i, run in ipairs((support.train(4, flags))) do
    for _, key in ipairs { "loss", "balance_loss", "z_loss" } do
      t.close(column(run, key), column(wanted, key), { atol = 1e-5 }, layouts[i] .. ": " .. key)
    end
    t.close(column(run, "grad_norm"), column(wanted, "grad_norm"), { rtol = 1e-4 }, layouts[i])
    t.equal(run[20].expert_counts, wanted[20].expert_counts, layouts[i])
  end
end)
