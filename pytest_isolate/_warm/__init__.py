"""A pool's warm process: it forks each job's supervisor, and spares its pytest a new interpreter."""
