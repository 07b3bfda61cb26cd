//! A causal transformer.

use candle_core::{D, Module, Result, Tensor};
use candle_nn::{Embedding, Linear, VarBuilder, embedding, linear_no_bias, ops};

pub const WORDS: usize = 8192;
const WIDTH: usize = 768;
const HEADS: usize = 12;

/// By layer, the keys and the values so far.
pub type Cache = Vec<[Tensor; 2]>;

pub struct Model {
    words: Embedding,
    layers: Vec<Layer>,
    output: Linear,
}

struct Layer {
    inputs: Linear,
    mixed: Linear,
    up: Linear,
    down: Linear,
}

impl Model {
    pub fn new(layers: usize, weights: VarBuilder) -> Result<Self> {
        let layer = |at| {
            let linear =
                |name, from, to| linear_no_bias(from * WIDTH, to * WIDTH, weights.pp(at).pp(name));
            let (inputs, mixed) = (linear("inputs", 1, 3)?, linear("mixed", 1, 1)?);
            Ok(Layer { inputs, mixed, up: linear("up", 1, 4)?, down: linear("down", 4, 1)? })
        };
        Ok(Self {
            words: embedding(WORDS, WIDTH, weights.pp("words"))?,
            layers: (0..layers).map(layer).collect::<Result<_>>()?,
            output: linear_no_bias(WIDTH, WORDS, weights.pp("output"))?,
        })
    }

    /// With a cache, each row of `words` has one.
    pub fn forward(&self, words: &Tensor, mut cache: Option<&mut Cache>) -> Result<Tensor> {
        let (batch, length) = words.dims2()?;
        let mut x = self.words.forward(words)?;
        let mask = ((Tensor::tril2(length, x.dtype(), x.device())? - 1.0)? * 1e9)?;
        for (at, layer) in self.layers.iter().enumerate() {
            let inputs = layer.inputs.forward(&normalized(&x)?)?;
            let inputs = inputs.reshape((batch, length, 3, HEADS, ()))?.permute((2, 0, 3, 1, 4))?;
            let part = |index| inputs.get(index)?.contiguous();
            let (queries, mut keys, mut values) = (part(0)?, part(1)?, part(2)?);
            match &mut cache {
                Some(cache) if at < cache.len() => {
                    keys = Tensor::cat(&[&cache[at][0], &keys], 2)?;
                    values = Tensor::cat(&[&cache[at][1], &values], 2)?;
                    cache[at] = [keys.clone(), values.clone()];
                }
                Some(cache) => cache.push([keys.clone(), values.clone()]),
                None => {}
            }
            let scores = (queries.matmul(&keys.t()?)? / 8.0)?.broadcast_add(&mask)?;
            let mixed = ops::softmax(&scores, D::Minus1)?.matmul(&values)?;
            x = (x + layer.mixed.forward(&mixed.transpose(1, 2)?.flatten_from(2)?)?)?;
            x = (&x + layer.down.forward(&layer.up.forward(&normalized(&x)?)?.gelu()?)?)?;
        }
        self.output.forward(&normalized(&x)?)
    }
}

fn normalized(x: &Tensor) -> Result<Tensor> {
    x.broadcast_div(&(x.sqr()?.mean_keepdim(D::Minus1)? + 1e-5)?.sqrt()?)
}
