//! The `cuvmm` command.

fn main() -> std::process::ExitCode {
    cuvmm::cli::main()
}
