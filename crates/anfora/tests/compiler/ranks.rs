//! Ranks as threads, against one trainer on the whole batch. The Python tests use real processes.

use std::collections::{HashSet, VecDeque};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};

use anfora::engine::{Compiled, OptimizerForm, ParameterGroup, ProcessGroup, StepSpec, training_step};
use anfora::{
    Collective, DType, Device, Error, Loss, Model, Optimizer, Options, Recipe, Scalar, Tensor, Trainer,
};
use anfora_ir::{TensorType, text};

use crate::support::{Random, check_compiled, options};

const MODEL: &str = "
    weight table: f32[50, 48] = normal(0, 1);
    weight inner: f32[48, 24000] = normal(0, 0.1);
    weight head: f32[24000, 50] = normal(0, 0.01);
    frozen seen: i64 = 0;
    fn main(ids: i64[batch]) { assign(seen, seen + 1); tanh(gather(table, ids) @ inner) @ head }";

/// Each rank sends its vector to all, and adds up what it gets in the order of the ranks.
struct Channels {
    rank: usize,
    to: Vec<Sender<Tensor>>,
    from: Vec<Receiver<Tensor>>,
    away: VecDeque<Tensor>,
    /// The address of each vector of a megabyte or more.
    addresses: Arc<Mutex<HashSet<usize>>>,
    /// The elements that it has summed.
    traffic: Arc<Mutex<usize>>,
}

impl Collective for Channels {
    fn rank(&self) -> usize {
        self.rank
    }

    fn ranks(&self) -> usize {
        self.to.len()
    }

    fn start_sum(&mut self, vector: Tensor) -> Result<(), String> {
        *self.traffic.lock().unwrap() += vector.len();
        let bytes = vector.bytes();
        self.addresses.lock().unwrap().extend((bytes.len() >= 1 << 20).then_some(bytes.as_ptr() as usize));
        let copy = Tensor::from_bytes(vector.dtype(), vector.shape(), bytes).unwrap();
        self.away.push_back(vector);
        self.to.iter().try_for_each(|to| to.send(copy.clone())).map_err(|_| "a rank is gone".into())
    }

    fn finish_sum(&mut self) -> Result<Tensor, String> {
        let parts: Result<Vec<_>, _> = self.from.iter().map(Receiver::recv).collect();
        let (parts, mut vector) = (parts.map_err(|_| "a rank is gone")?, self.away.pop_front().unwrap());
        let length = vector.len();
        assert!(parts.iter().all(|part| (part.dtype(), part.len()) == (parts[0].dtype(), length)));
        let sum = |at: usize| match parts[0].dtype() {
            DType::I64 => Scalar::Int(parts.iter().map(|part| part.get(at).as_i64()).sum()),
            _ => Scalar::Float(parts.iter().map(|part| part.get(at).as_f64()).sum()),
        };
        let sums = Tensor::from_fn(parts[0].dtype(), &[length], sum).unwrap();
        vector.bytes_mut().copy_from_slice(sums.bytes());
        Ok(vector)
    }
}

fn on_ranks<T: Send>(count: usize, work: impl Fn(Channels) -> T + Sync) -> Vec<T> {
    let blank = |rank| Channels {
        rank,
        to: Vec::new(),
        from: Vec::new(),
        away: VecDeque::new(),
        addresses: Arc::default(),
        traffic: Arc::default(),
    };
    let mut ranks: Vec<_> = (0..count).map(blank).collect();
    for (from, to) in (0..count).flat_map(|from| (0..count).map(move |to| (from, to))) {
        let (sender, receiver) = channel();
        ranks[from].to.push(sender);
        ranks[to].from.push(receiver);
    }
    std::thread::scope(|scope| {
        let threads: Vec<_> = ranks.into_iter().map(|rank| scope.spawn(|| work(rank))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

fn trainer(text: &str, seed: usize, accumulate: usize) -> Trainer {
    let mut options = Options::default();
    (options.seed, options.threads) = (seed as u64, Some(1));
    let optimizer = Optimizer::new("sgd").unwrap().with("lr", 0.1).unwrap().with("momentum", 0.9).unwrap();
    let mut recipe = Recipe::new(Loss::CrossEntropy, optimizer);
    recipe.accumulate = accumulate;
    Trainer::with_recipe(&Model::parse(text, &options).unwrap(), &recipe).unwrap()
}

/// The rows that one of so many ranks takes.
fn batch(rows: usize, rank: usize, ranks: usize) -> [Tensor; 2] {
    let mut random = Random(rows as u64);
    [(); 2].map(|()| {
        let all = random.tensor(&TensorType::new(DType::I64, [rows]));
        let own: Vec<_> = all.scalars().map(Scalar::as_i64).skip(rank).step_by(ranks).collect();
        Tensor::new(&[own.len()], &own).unwrap()
    })
}

fn assert_close(found: &Trainer, expected: &Trainer) {
    let [found, expected] = [found, expected].map(|trainer| trainer.model().weights().unwrap());
    for ((name, found), (_, expected)) in found.iter().zip(&expected) {
        let is_close = |(a, b): (Scalar, Scalar)| (a.as_f64() - b.as_f64()).abs() < 1e-5;
        assert!(found.scalars().zip(expected.scalars()).all(is_close), "{name}");
    }
}

#[test]
fn a_half_accumulated_checkpoint_goes_on_among_ranks_and_its_gradient_travels_once() {
    let (mut alone, path) = (trainer(MODEL, 0, 3), format!("{}/half.anfora", env!("CARGO_TARGET_TMPDIR")));
    alone.step(&batch(5, 0, 1)).unwrap();
    alone.save(&path).unwrap();
    let losses = [4, 2].map(|rows| alone.step(&batch(rows, 0, 1)).unwrap());
    for trainer in on_ranks(3, |collective| {
        let (rank, traffic) = (collective.rank, collective.traffic.clone());
        let mut trainer = Trainer::load(&path, &Options::default()).unwrap();
        trainer.join(collective).unwrap();
        for ((rows, expected), sent) in [4, 2].into_iter().zip(losses).zip([0..100, 2_354_400..2_354_500]) {
            *traffic.lock().unwrap() = 0;
            assert!((trainer.step(&batch(rows, rank, 3)).unwrap() - expected).abs() < 1e-5);
            assert!(sent.contains(&*traffic.lock().unwrap()));
        }
        trainer
    }) {
        assert_close(&trainer, &alone);
        assert_eq!(trainer.examples(), 11);
    }
}

#[test]
fn shards_match_one_process_and_their_checkpoint_loads_at_any_number_of_ranks() {
    let text = "weight table: bf16[50, 7] = normal(0, 1); weight head: f32[7, 50] = normal(0, 1); weight bias: f32[50] = 0;
        fn main(ids: i64[batch]) { tanh(cast(gather(table, ids), to=f32)) @ head + bias }";
    let (mut alone, path) = (trainer(text, 0, 2), format!("{}/shards.anfora", env!("CARGO_TARGET_TMPDIR")));
    alone.save(&path).unwrap();
    // Each job ends between the micro-batches of an update, or just after one.
    for (ranks, sizes) in [(4, [9, 3, 8]), (3, [5, 6, 7]), (1, [4, 2, 3])] {
        let losses = sizes.map(|rows| alone.step(&batch(rows, 0, 1)).unwrap());
        for own in on_ranks(ranks, |collective| {
            let (rank, mut own) = (collective.rank, trainer(text, 1, 2));
            own.join_sharded(collective).unwrap();
            own.restore(&path).unwrap();
            for (rows, expected) in sizes.into_iter().zip(losses) {
                assert!((own.step(&batch(rows, rank, ranks)).unwrap() - expected).abs() < 1e-5);
            }
            assert!(own.save(&path).unwrap_err().to_string().contains("save_together"));
            assert!(own.save_together("wrong.name").unwrap_err().to_string().contains("must end in"));
            own.save_together(&path).unwrap();
            own
        }) {
            assert_close(&own, &alone);
        }
    }
    let mut loaded = Trainer::load(&path, &Options::default()).unwrap();
    [&mut loaded, &mut alone].into_iter().for_each(|trainer| trainer.flush().unwrap());
    assert_close(&loaded, &alone);
}

/// Each of its layers fills a bucket, and no two have the same size.
fn deep_model() -> String {
    let sizes = |at: usize| format!("{}, {}", 1040 - at, 1039 - at);
    let weights: String =
        (0..12).map(|at| format!("weight w{at}: f32[{}] = normal(0, 0.03);", sizes(at))).collect();
    let body = (0..12).fold("gather(table, ids)".into(), |x, at| format!("tanh({x} @ w{at})"));
    format!("weight table: f32[50, 1040] = normal(0, 1); {weights} fn main(ids: i64[batch]) {{ {body} }}")
}

#[test]
fn shards_hold_only_a_few_whole_gradients_at_once_even_when_a_rank_gives_up() {
    let text = deep_model();
    let mut alone = trainer(&text, 0, 1);
    let losses = [6, 6].map(|rows| alone.step(&batch(rows, 0, 1)).unwrap());
    for own in on_ranks(2, |collective| {
        let (rank, addresses, mut own) =
            (collective.rank, collective.addresses.clone(), trainer(&text, 0, 1));
        own.join_sharded(collective).unwrap();
        let [ids, labels] = batch(6, rank, 2);
        let labels = if rank == 1 { Tensor::new(&[3], &[0i64, 5000, 2]).unwrap() } else { labels };
        assert!(own.step(&[ids, labels]).unwrap_err().to_string().contains("5000"));
        for expected in losses {
            addresses.lock().unwrap().clear();
            assert!((own.step(&batch(6, rank, 2)).unwrap() - expected).abs() < 1e-5);
        }
        let count = addresses.lock().unwrap().len();
        assert!((1..=5).contains(&count), "{count} buckets");
        own
    }) {
        assert_close(&own, &alone);
    }
}

/// Scalars lie on one rank each, and so meet the other parameters' norms in another way.
const WITH_SCALARS: &str =
    "weight gain: f32 = 1; weight table: bf16[50, 7] = normal(0, 1); weight shift: f32 = 0.5;
    weight head: f32[7, 50] = normal(0, 1); weight single: f32[1] = 2;
    fn main(ids: i64[batch]) { tanh(cast(gather(table, ids), to=f32) + shift) @ head * gain * single }";

fn clipping_trainer(device: Device, name: &str, settings: &[&str]) -> Trainer {
    let mut options = Options::default();
    (options.device, options.threads) = (device, Some(1));
    let optimizer = Optimizer::new(name).unwrap().with("max_grad_norm", 0.5).unwrap();
    let value = |setting: &str| if ["momentum", "weight_decay"].contains(&setting) { 0.25 } else { 1.0 };
    let with = |optimizer: Optimizer, &setting| optimizer.with(setting, value(setting)).unwrap();
    let model = Model::parse(WITH_SCALARS, &options).unwrap();
    Trainer::new(&model, Loss::CrossEntropy, settings.iter().fold(optimizer, with)).unwrap()
}

#[test]
fn every_optimizer_keeps_its_meaning_in_shards() {
    let cases: [(_, &[_]); 8] = [
        ("sgd", &[]),
        ("sgd", &["momentum", "nesterov", "weight_decay"]),
        ("rmsprop", &[]),
        ("rmsprop", &["centered", "momentum"]),
        ("ftrl", &["weight_decay"]),
        ("adam", &["amsgrad", "weight_decay"]),
        ("adamw", &[]),
        ("adagrad", &[]),
    ];
    for (name, settings) in cases {
        let mut alone = clipping_trainer(Device::Cpu, name, settings);
        [9, 7, 8].into_iter().for_each(|rows| _ = alone.step(&batch(rows, 0, 1)).unwrap());
        for own in on_ranks(3, |collective| {
            let (rank, mut own) = (collective.rank, clipping_trainer(Device::Cpu, name, settings));
            own.join_sharded(collective).unwrap();
            [9, 7, 8].into_iter().for_each(|rows| _ = own.step(&batch(rows, rank, 3)).unwrap());
            own
        }) {
            assert_close(&own, &alone);
        }
    }
}

#[test]
fn optimizer_state_stays_with_its_weight_when_they_are_not_read_in_order() {
    let text = "weight head: f32[50, 50] = normal(0, 1); weight table: f32[50, 50] = normal(0, 1);
        fn main(ids: i64[batch]) { tanh(gather(table, ids)) @ head }";
    for accumulate in [1, 2] {
        let started = || {
            let mut own = trainer(text, 0, accumulate);
            [5, 6, 7].into_iter().for_each(|rows| _ = own.step(&batch(rows, 0, 1)).unwrap());
            own
        };
        let mut alone = started();
        alone.step(&batch(8, 0, 1)).unwrap();
        for own in on_ranks(2, |collective| {
            let (rank, mut own) = (collective.rank, started());
            own.join(collective).unwrap();
            own.step(&batch(8, rank, 2)).unwrap();
            own
        }) {
            assert_close(&own, &alone);
        }
    }
}

#[cfg(feature = "emulator")]
#[test]
fn ranks_on_emulated_gpus_match_one_process_and_keep_their_buckets_from_the_hosts() {
    let mut alone = clipping_trainer(Device::Cpu, "sgd", &["momentum"]);
    let losses = [8, 8].map(|rows| alone.step(&batch(rows, 0, 1)).unwrap());
    for is_sharded in [false, true] {
        for own in on_ranks(2, |collective| {
            let (rank, traffic) = (collective.rank, collective.traffic.clone());
            let mut own = clipping_trainer(Device::Emulated, "sgd", &["momentum"]);
            if is_sharded { own.join_sharded(collective) } else { own.join(collective) }.unwrap();
            let [ids, labels] = batch(8, rank, 2);
            let labels = if rank == 1 { Tensor::new(&[4], &[0i64, 1, 50, 2]).unwrap() } else { labels };
            let refusal = own.step(&[ids, labels]).unwrap_err().to_string();
            assert!(
                refusal.contains("50") && refusal.starts_with("rank 1 cannot go on") == (rank == 0),
                "{refusal}"
            );
            let before = *traffic.lock().unwrap();
            for expected in losses {
                assert!((own.step(&batch(8, rank, 2)).unwrap() - expected).abs() < 1e-5);
            }
            assert!(*traffic.lock().unwrap() - before < 100);
            own
        }) {
            assert_close(&own, &alone);
        }
    }
}

#[cfg(feature = "emulator")]
#[test]
fn a_rank_on_a_cpu_cannot_join_one_on_a_gpu() {
    for refusal in on_ranks(2, |collective| {
        let device = [Device::Cpu, Device::Emulated][collective.rank];
        clipping_trainer(device, "sgd", &[]).join(collective).unwrap_err().to_string()
    }) {
        assert!(refusal.contains("kinds of device"), "{refusal}");
    }
}

const SMALL: &str =
    "weight table: f32[50, 50] = normal(0, 1); fn main(ids: i64[batch]) { gather(table, ids) }";

#[test]
fn weights_that_are_replaced_become_the_first_ranks() {
    let mut alone = trainer(SMALL, 0, 1);
    alone.step(&batch(4, 0, 1)).unwrap();
    on_ranks(2, |collective| {
        let (rank, mut own) = (collective.rank, trainer(SMALL, 7, 1));
        own.join(collective).unwrap();
        if rank == 0 {
            own.model().set_weights(&trainer(SMALL, 0, 1).model().weights().unwrap()).unwrap();
        }
        own.step(&batch(4, rank, 2)).unwrap();
        own
    })
    .iter()
    .for_each(|own| assert_close(own, &alone));
}

#[test]
fn a_lost_rank_changes_nothing() {
    on_ranks(2, |collective| {
        let (rank, mut own) = (collective.rank, trainer(SMALL, 0, 1));
        own.join(collective).unwrap();
        for _ in 0..2 * rank {
            let error = own.step(&batch(4, rank, 2)).unwrap_err();
            assert!(
                matches!(error, Error::Ranks(why) if why.contains("lost touch with the others: a rank is gone"))
            );
        }
        assert_close(&own, &trainer(SMALL, 0, 1));
    });
}

#[test]
fn ranks_that_differ_are_refused() {
    let other = SMALL.replace("gather(table, ids)", "-gather(table, ids)");
    for (text, head_start, cause) in
        [(&other[..], 0, "models or losses differ"), (SMALL, 1, "taken 0 and 1 steps")]
    {
        on_ranks(2, |collective| {
            let rank = collective.rank;
            let mut own = trainer([SMALL, text][rank], 0, 1);
            (0..rank * head_start).for_each(|_| _ = own.step(&batch(4, 0, 1)));
            own.join(collective).unwrap();
            let error = own.step(&batch(4, rank, 2)).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        });
    }
}

#[test]
fn each_rank_draws_its_own_masks() {
    let text = "weight table: f32[50, 50] = 1; frozen key: i64 = 7;
        fn main(ids: i64[batch]) { dropout(gather(table, ids), key, ratio=0.5) }";
    let loss = |collective: Channels| {
        let mut own = trainer(text, 0, 1);
        own.join(collective).unwrap();
        own.step(&batch(4, 0, 1)).unwrap()
    };
    let alone = trainer(text, 0, 1).step(&batch(4, 0, 1)).unwrap();
    assert_eq!(on_ranks(1, loss), [alone]);
    assert!((on_ranks(2, loss)[0] - alone).abs() > 1e-3);
}

#[test]
fn a_bucket_travels_beside_the_backward_pass_and_is_never_copied() {
    let layers =
        "weight a: f32[1024, 1024] = 0; weight b: f32[1024, 1024] = 0; weight c: f32[1024, 1024] = 0;
        fn main(x: f32[8, 1024]) { mean(tanh(tanh(tanh(x @ a) @ b) @ c)) }";
    let module = text::parse("layers", layers).unwrap();
    let weights = module.weights.keys().collect();
    let group = ParameterGroup { weights, form: OptimizerForm::new("sgd", |_| false).unwrap() };
    let spec = StepSpec { groups: vec![group], rank: Some(0), ..StepSpec::default() };
    let compiler = ProcessGroup::compiler(&options(&[]).compiler().unwrap());
    let step = training_step(module, &spec, &compiler).unwrap().update;
    let types: Vec<_> = step.parameters(step.entry).map(|(_, ty)| ty.as_tensor().unwrap().clone()).collect();
    let shapes: Vec<_> = types.iter().map(|ty| ty.sizes().unwrap()).collect();
    let mut compiled = Compiled::new(step, &compiler).unwrap();
    let bound = compiled.bind(types.iter().map(|ty| ty.dtype).zip(shapes.iter().map(Vec::as_slice))).unwrap();
    let letter = |line: String| match line.split(' ').next() {
        Some("matmul") if line.contains("1024x1024x8") => Some('g'),
        Some("all-reduce") => Some(if line.contains("start") { '>' } else { '<' }),
        Some("kernel") if line.contains("1048576") => Some('u'),
        _ => None,
    };
    let outline: String =
        bound.plan().program.steps.iter().filter_map(|step| letter(step.summary())).collect();
    assert_eq!(outline, "g>g>g><<<uuu");
}

#[test]
fn a_process_alone_sums_to_its_own_value() {
    let module = text::parse("case", "fn main(x: f32[3]) { all_reduce(all_reduce(x) * 2) }").unwrap();
    let module = text::parse("printed", &module.to_string()).unwrap();
    let x = [Tensor::new(&[3], &[1f32, 2., 3.]).unwrap()];
    check_compiled(&module, &x, &options(&[])).unwrap();
    let looped = "fn main(x: f32[3]) { if(sum(x) > 0, fn() { all_reduce(x) }, fn() { x }) }";
    let error = Model::parse(looped, &options(&[])).and_then(|model| model.run(&x)).unwrap_err();
    assert!(error.to_string().contains("cannot be inside a branch"), "{error}");
}
