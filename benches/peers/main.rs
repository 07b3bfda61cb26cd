//! cuvmm beside PyTorch's allocator and the driver's, in one run, as Markdown tables.
//!
//! `cargo bench --features cli --bench peers [-- TABLES...]`, where the tables are any of `replay`,
//! `ballast`, `threads` and `bandwidth`. With no GPU it times cuvmm alone, on the simulated driver.

#![allow(unsafe_code)]

mod contenders;
mod measures;
mod worker;

use std::{env, fs};

use cudarc::driver::CudaContext;
use cuvmm::Allocator;
use cuvmm::cli::Trace;

use self::worker::Worker;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

const MIB: usize = 1 << 20;
const TABLES: [&str; 4] = ["replay", "ballast", "threads", "bandwidth"];
/// A machine's speed drifts, so the allocators take turns, and each figure is a median of this many.
const ROUNDS: usize = 3;

fn median(mut figures: Vec<f64>) -> f64 {
    figures.sort_by(f64::total_cmp);
    figures.get(figures.len() / 2).copied().unwrap_or(f64::NAN)
}

/// Cargo runs a benchmark in the package's folder.
fn traces() -> Result<Vec<(String, Trace)>> {
    let mut traces = Vec::new();
    for entry in fs::read_dir("benches/traces")? {
        let path = entry?.path();
        if let Some(name) = path.file_name().and_then(|it| it.to_str()?.strip_suffix(".pickle.gz"))
        {
            traces.push((name.to_owned(), Trace::read(&path, None)?));
        }
    }
    traces.sort_by(|(low, _), (high, _)| low.cmp(high));
    Ok(traces)
}

/// A measure's figures, by worker.
struct Figures(Vec<Vec<f64>>);

impl Figures {
    fn column(&self, figure: usize) -> Vec<f64> {
        self.0.iter().map(|figures| figures[figure]).collect()
    }
}

struct Field {
    workers: Vec<Worker>,
    traces: Vec<(String, Trace)>,
}

impl Field {
    fn take(&mut self, measure: &str, rounds: usize) -> Result<Figures> {
        let mut answers = vec![Vec::<Vec<f64>>::new(); self.workers.len()];
        for _ in 0..rounds {
            for (worker, answers) in self.workers.iter_mut().zip(&mut answers) {
                // A pass with no cache takes seconds, and one is enough.
                if answers.is_empty()
                    || worker.name != "cuMemAlloc"
                    || !measure.starts_with("replay")
                {
                    answers.push(worker.ask(measure)?);
                }
            }
        }
        let medians = |answers: Vec<Vec<f64>>| {
            (0..answers[0].len())
                .map(|at| median(answers.iter().map(|it| it[at]).collect()))
                .collect()
        };
        Ok(Figures(answers.into_iter().map(medians).collect()))
    }

    fn print_head(&self, title: &str, more: &[&str]) {
        let heads: Vec<_> = self.workers.iter().map(|it| it.name).chain(more.to_vec()).collect();
        println!("\n| {title} | {} |\n|---|{}", heads.join(" | "), "--:|".repeat(heads.len()));
    }

    fn replay(&mut self) -> Result {
        let rows = (0..self.traces.len()).map(|at| self.take(&format!("replay {at}"), ROUNDS));
        let rows = rows.collect::<Result<Vec<_>>>()?;
        let rows = || self.traces.iter().zip(&rows);

        self.print_head("warm, ns", &["chunks that cuvmm maps in a pass"]);
        for ((name, _), row) in rows() {
            print_row(name, 0, row.column(2).into_iter().chain([row.0[0][3]]));
        }
        self.print_head("first pass, ms", &[]);
        rows().for_each(|((name, _), row)| print_row(name, 0, row.column(0)));
        let sum = |worker: usize| rows().map(|(_, row)| row.0[worker][0]).sum();
        print_row("all", 0, (0..self.workers.len()).map(sum));

        self.print_head("waste, MiB", &["requested peak", "0.75% + 64 MiB"]);
        for ((name, trace), row) in rows() {
            let peak = (trace.peak_requested() / MIB) as f64;
            print_row(name, 0, row.column(1).into_iter().chain([peak, peak * 0.0075 + 64.0]));
        }
        Ok(())
    }

    fn ballast(&mut self) -> Result {
        for spare in [10, 5] {
            self.print_head(&format!("ms, with {}% to spare", f64::from(spare) / 10.0), &[]);
            for at in 0..self.traces.len() {
                let row = self.take(&format!("squeeze {at} {spare}"), 1)?;
                print_row(&self.traces[at].0, 0, row.column(0));
            }
        }
        Ok(())
    }

    fn threads(&mut self) -> Result {
        self.print_head("million pairs a second", &[]);
        print_row("one thread", 2, self.take("threads 1", ROUNDS)?.column(0));
        print_row("eight, in all", 2, self.take("threads 8", ROUNDS)?.column(0));
        self.print_head("µs", &[]);
        let row = self.take("overtake", 5)?;
        print_row("a growth by 8 GiB", 0, row.column(0));
        print_row("the longest cached pair meanwhile", 0, row.column(1));
        self.print_head("ns a pair", &[]);
        print_row("on a stream", 0, self.take("pairs 0", ROUNDS)?.column(0));
        let row = self.take(&format!("pairs {}", worker::PER_THREAD), ROUNDS)?;
        print_row("on the per-thread default stream", 0, row.column(0));
        Ok(())
    }

    fn bandwidth(&mut self) -> Result {
        self.print_head("GB/s", &[]);
        for mib in [64, 512, 4096] {
            let row = self.take(&format!("bandwidth {mib}"), ROUNDS)?;
            print_row(&format!("a copy of {mib} MiB"), 0, row.column(0));
            print_row(&format!("a kernel on {mib} MiB"), 0, row.column(1));
        }
        Ok(())
    }
}

fn print_row(name: &str, decimals: usize, figures: impl IntoIterator<Item = f64>) {
    let cell = |it: f64| if it.is_nan() { "-".into() } else { format!("{it:.decimals$}") };
    println!("| {name} | {} |", figures.into_iter().map(cell).collect::<Vec<_>>().join(" | "));
}

fn on_gpu(scratch: &std::path::Path) -> Result<Vec<Worker>> {
    println!("{}", CudaContext::new(0)?.name()?);
    let mut workers = vec![
        Worker::start("cuvmm, Rust", "rust", "")?,
        Worker::start("cuvmm, C", "c", &worker::c_library()?)?,
    ];
    match worker::torch_library(scratch) {
        Ok(torch) => {
            workers.push(Worker::start("PyTorch", "default", &torch)?);
            workers.push(Worker::start("expandable", "expandable", &torch)?);
        }
        Err(error) => println!("PyTorch is left out, because {error}"),
    }
    workers.push(Worker::start("cuMemAllocAsync", "pool", "")?);
    workers.push(Worker::start("cuMemAlloc", "plain", "")?);
    Ok(workers)
}

fn main() -> Result {
    let arguments: Vec<_> = env::args().skip(1).filter(|it| it != "--bench").collect();
    if let [flag, kind, library] = &arguments[..]
        && flag == "--serve"
    {
        return worker::serve(kind, library);
    }
    if let Some(unknown) = arguments.iter().find(|it| !TABLES.contains(&it.as_str())) {
        return Err(format!("there is no table `{unknown}`: choose from {TABLES:?}").into());
    }
    let (scratch, absence) = (tempfile::tempdir()?, Allocator::new(0).err());
    let workers = match &absence {
        None => on_gpu(scratch.path())?,
        Some(error) => {
            println!("The simulated driver, because {error}");
            vec![Worker::start("cuvmm, Rust", "simulated", "")?]
        }
    };
    let mut field = Field { workers, traces: traces()? };
    field.take("ready", 1)?;
    for table in
        TABLES.into_iter().filter(|it| arguments.is_empty() || arguments.iter().any(|a| a == it))
    {
        match table {
            "replay" => field.replay()?,
            "threads" => field.threads()?,
            "ballast" if absence.is_none() => field.ballast()?,
            "bandwidth" if absence.is_none() => field.bandwidth()?,
            _ => {}
        }
    }
    Ok(())
}
