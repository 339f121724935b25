// Shadows CuPy's header: the templates in threads.h already cover every type.
#pragma once
