//! A process for each allocator, which takes a measure for each line that it is sent.

use std::io::{self, BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::{env, fs};

use cudarc::driver::CudaContext;
use cuvmm::Allocator;
use cuvmm::cli::Trace;
use cuvmm::sim::SimDriver;

use crate::contenders::{Contender, DriverPool, Loaded, Plain, Rust};
use crate::measures::Bench;
use crate::{Result, traces};

/// The place of the per-thread default stream, which comes after the others.
pub const PER_THREAD: usize = 16;

pub struct Worker {
    pub name: &'static str,
    process: Child,
    answers: BufReader<ChildStdout>,
}

impl Worker {
    /// `kind` and `library` are for [`serve`].
    pub fn start(name: &'static str, kind: &str, library: &str) -> Result<Self> {
        let is_expandable = if kind == "expandable" { "True" } else { "False" };
        let mut process = Command::new(env::current_exe()?)
            .args(["--serve", kind, library])
            .env("PYTORCH_CUDA_ALLOC_CONF", format!("expandable_segments:{is_expandable}"))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let answers = BufReader::new(process.stdout.take().ok_or("no pipe")?);
        Ok(Self { name, process, answers })
    }

    pub fn ask(&mut self, measure: &str) -> Result<Vec<f64>> {
        let mut answer = String::new();
        writeln!(self.process.stdin.as_ref().ok_or("no pipe")?, "{measure}")?;
        if self.answers.read_line(&mut answer)? == 0 {
            return Err(format!("the process for {} ended at `{measure}`", self.name).into());
        }
        answer.split_whitespace().map(|figure| Ok(figure.parse()?)).collect()
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let _ = self.process.wait();
    }
}

pub fn serve(kind: &str, library: &str) -> Result {
    if kind == "simulated" {
        let sim = SimDriver::default();
        let allocator = Allocator::builder().simulated(&sim).build()?;
        let queues = (0..PER_THREAD).map(|_| sim.stream(0)).chain([sim.per_thread_stream(0)]);
        let streams = queues.map(|queue| allocator.stream(&queue?));
        let streams = streams.collect::<cuvmm::Result<_>>()?;
        return answer(Bench(Rust(allocator, streams), None));
    }
    let context = CudaContext::new(0)?;
    let queues = (0..PER_THREAD).map(|_| Ok(context.new_stream()?));
    let queues: Vec<_> = queues.chain([Ok(context.per_thread_stream())]).collect::<Result<_>>()?;
    let first = queues.first().cloned();
    match kind {
        "rust" => {
            let allocator = Allocator::new(0)?;
            let streams = queues.iter().map(|it| allocator.stream(it));
            let streams = streams.collect::<cuvmm::Result<_>>()?;
            answer(Bench(Rust(allocator, streams), first))
        }
        "pool" => answer(Bench(DriverPool::new(queues)?, first)),
        "plain" => answer(Bench(Plain, first)),
        _ => answer(Bench(Loaded::new(library, kind == "c", queues)?, first)),
    }
}

fn answer(bench: Bench<impl Contender>) -> Result {
    let traces: Vec<Trace> = traces()?.into_iter().map(|(_, trace)| trace).collect();
    for line in io::stdin().lines() {
        let figures = match line?.split(' ').collect::<Vec<_>>()[..] {
            ["ready"] => Vec::new(),
            ["replay", trace] => bench.replay(&traces[trace.parse::<usize>()?])?,
            ["squeeze", trace, spare] => {
                bench.squeeze(&traces[trace.parse::<usize>()?], spare.parse()?)?
            }
            ["threads", count] => bench.threads(count.parse()?),
            ["pairs", stream] => bench.pairs(stream.parse()?),
            ["overtake"] => bench.overtake()?,
            ["bandwidth", mib] => bench.bandwidth(mib.parse()?)?,
            _ => return Err("there is no such measure".into()),
        };
        bench.start_afresh()?;
        println!("{}", figures.iter().map(f64::to_string).collect::<Vec<_>>().join(" "));
    }
    // The libraries keep their streams to the end.
    std::mem::forget(bench);
    Ok(())
}

/// `libcuvmm.so`: from `CUVMM_LIBRARY`, or else built now.
pub fn c_library() -> Result<String> {
    if let Ok(path) = env::var("CUVMM_LIBRARY") {
        return Ok(path);
    }
    output_of(Command::new("cargo").args(["build", "--release", "--package", "cuvmm-c"]))?;
    let built = env::current_exe()?.with_file_name("../libcuvmm.so");
    Ok(fs::canonicalize(built)?.display().to_string())
}

/// Compiles `torch.cpp` into `folder`, against the PyTorch of `python3`.
pub fn torch_library(folder: &Path) -> Result<String> {
    const FIND: &str = "import importlib.util as it; print(it.find_spec('torch').origin)";
    let module = output_of(Command::new("python3").args(["-c", FIND]))?;
    let torch = module.trim().trim_end_matches("/__init__.py");
    let cuda = env::var("CUDA_HOME").unwrap_or_else(|_| "/usr/local/cuda".into());
    let built = folder.join("torch.so").display().to_string();
    output_of(
        Command::new("g++")
            .args([
                "-O2",
                "-std=c++20",
                "-shared",
                "-fPIC",
                "benches/peers/torch.cpp",
                "-o",
                &built,
            ])
            .args([format!("-I{torch}/include"), format!("-I{cuda}/include")])
            .args([format!("-L{torch}/lib"), format!("-Wl,-rpath,{torch}/lib")])
            .args(["-lc10", "-lc10_cuda"]),
    )?;
    Ok(built)
}

fn output_of(command: &mut Command) -> Result<String> {
    let name = command.get_program().display().to_string();
    let output = command.output().map_err(|error| format!("{name}: {error}"))?;
    if !output.status.success() {
        return Err(format!("{name} failed: {}", String::from_utf8_lossy(&output.stderr)).into());
    }
    Ok(String::from_utf8(output.stdout)?)
}
