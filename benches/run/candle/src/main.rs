//! `candle-jobs train|decode STEPS [tuned]` runs a transformer with random weights, and prints one line
//! for `programs.py`. The first third of the steps is not timed.

mod model;
mod pool;

use std::env;
use std::time::Instant;

use candle_core::{D, DType, Device, Result, Tensor, bail};
use candle_nn::{AdamW, Optimizer, VarBuilder, VarMap, loss};

use self::model::{Cache, Model, WORDS};

fn main() -> Result<()> {
    let arguments = Vec::from_iter(env::args().skip(1));
    let [job, steps, rest @ ..] = &arguments[..] else {
        bail!("give train or decode, and the steps")
    };
    let (steps, device) = (steps.parse::<usize>()?, Device::new_cuda(0)?);
    if rest == ["tuned"] {
        pool::keep_everything();
    }
    device.set_seed(1)?;
    let (result, seconds) = match job.as_str() {
        "train" => train(&device, steps)?,
        "decode" => decode(&device, steps)?,
        _ => bail!("there is no job {job}"),
    };
    let [used, reserved] = pool::peaks();
    println!("{result} {seconds} {used} {reserved}");
    Ok(())
}

/// Each batch has another length. It gives the last loss.
fn train(device: &Device, steps: usize) -> Result<(String, f64)> {
    let weights = VarMap::new();
    let model = Model::new(6, VarBuilder::from_varmap(&weights, DType::F32, device))?;
    let mut optimizer = AdamW::new_lr(weights.all_vars(), 1e-4)?;
    let mut last = 0.0;
    let seconds = timed(device, steps, |step| {
        let (batch, length) = (8, 64 + step * 211 % 449);
        let words = (0..batch * (length + 1)).map(|at| ((at * at + step) % WORDS) as u32);
        let words = Tensor::from_iter(words, device)?.reshape((batch, length + 1))?;
        let logits = model.forward(&words.narrow(1, 0, length)?.contiguous()?, None)?;
        let loss = loss::cross_entropy(
            &logits.flatten_to(1)?,
            &words.narrow(1, 1, length)?.flatten_all()?,
        )?;
        optimizer.backward_step(&loss)?;
        loss.to_scalar::<f32>().map(|it| last = it)
    })?;
    Ok((last.to_string(), seconds))
}

/// The cache grows by a copy at each step. It gives a hash of the words.
fn decode(device: &Device, steps: usize) -> Result<(String, f64)> {
    let weights = VarMap::new();
    Model::new(12, VarBuilder::from_varmap(&weights, DType::F32, device))?;
    // Variables would keep every step's tensors for a backward pass.
    let fixed = weights
        .data()
        .lock()
        .unwrap()
        .iter()
        .map(|(name, it)| (name.clone(), it.detach()))
        .collect();
    let model = Model::new(12, VarBuilder::from_tensors(fixed, DType::F32, device))?;
    let (mut words, mut cache, mut hash) =
        (Tensor::arange(0u32, 8, device)?.unsqueeze(1)?, Cache::new(), 0u64);
    let seconds = timed(device, steps, |_| {
        words = model.forward(&words, Some(&mut cache))?.argmax(D::Minus1)?;
        let new = words.flatten_all()?.to_vec1::<u32>()?;
        hash = new.into_iter().fold(hash, |hash, it| hash.wrapping_mul(31).wrapping_add(it.into()));
        Ok(())
    })?;
    Ok((hash.to_string(), seconds))
}

fn timed(device: &Device, steps: usize, mut step: impl FnMut(usize) -> Result<()>) -> Result<f64> {
    (0..steps / 3).try_for_each(&mut step)?;
    device.synchronize()?;
    let start = Instant::now();
    (steps / 3..steps).try_for_each(step)?;
    device.synchronize()?;
    Ok(start.elapsed().as_secs_f64())
}
